"""The script that torchrun restarts in the recovery benchmark, with DCP at every fifth step, on a shared disk."""

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tests.support.cluster.restarting import Training, arguments


def main():
    args = arguments()
    training = Training(args)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(training.model, training.optimizer), strict=True))

    step = max((int(done.parent.name) for done in args.folder.glob("*/.metadata")), default=0)
    if step:
        found = state()
        dcp.load(found, checkpoint_id=args.folder / str(step))
        set_state_dict(
            training.model, training.optimizer, model_state_dict=found["model"], optim_state_dict=found["optimizer"]
        )
    while step < args.steps:
        step += 1
        training.step(step)
        if step % 5 == 0:
            dcp.save(state(), checkpoint_id=args.folder / str(step))


if __name__ == "__main__":
    main()
