"""Fine-tune a Hugging Face language model with FSDP2, saving to any URL.

    python examples/finetune_hf.py s3://bucket/smol --workers 2 --steps 20
    python examples/finetune_hf.py s3://bucket/smol --workers 3 --steps 40    # resumes at step 20
    ckpt-service save s3://bucket/smol                                        # from another terminal

It learns from --text FILE, or else from the Python language reference, which comes with Python.
"""

import argparse
import functools
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from ckpt_service import CheckpointError, ElasticSampler, Schedule, TrainerGroup

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class FineTune:
    def __init__(self, model=MODEL, text=None, batch_size=6, context=64, lr=5e-5):
        self.name, self.text, self.batch_size, self.context, self.lr = model, text, batch_size, context, lr

    def setup(self, ctx):
        logging.disable_progress_bar()
        torch.manual_seed(ctx.rank)
        self.model = AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32).train()
        blocks = [module for module in self.model.modules() if type(module).__name__ in self.model._no_split_modules]
        for module in [*blocks, self.model]:
            fully_shard(module, mesh=ctx.mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=self.lr)
        self.warmup = torch.optim.lr_scheduler.LinearLR(self.optimizer, 0.1, total_iters=10)

        text = Path(self.text).read_text(encoding="utf-8-sig") if self.text else "\n".join(topics.values())
        tokens = AutoTokenizer.from_pretrained(self.name)(text, return_tensors="pt", verbose=False).input_ids[0]
        samples = tokens.unfold(0, self.context, self.context)
        sampler = ElasticSampler(len(samples), batch_size=self.batch_size)
        self.batches = sampler.batches(DataLoader(samples, batch_sampler=sampler))
        return {"model": self.model, "optimizer": self.optimizer, "warmup": self.warmup, "sampler": sampler}

    def step(self, ctx):
        tokens = next(self.batches).to(ctx.device)
        loss = self.model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.warmup.step()
        return {"loss": loss}


@functools.lru_cache(1)  # so that each step is shown once
def show(step, loss):
    print(f"step {step}, loss {loss}", file=sys.stderr)


def show_progress(step, metrics):
    if metrics:
        show(step, f"{metrics['loss']:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="the run: a folder, or s3://bucket/name")
    parser.add_argument("--model", default=MODEL, help="a name on the Hub, such as distilbert/distilgpt2, or a folder")
    parser.add_argument("--text", help="a UTF-8 file to learn from")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20, help="train until this step")
    parser.add_argument("--every-steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=6, help="over all workers")
    parser.add_argument("--gpus-per-worker", type=float, help="by default 1 if the cluster has GPUs")
    args = parser.parse_args()

    task = functools.partial(FineTune, args.model, args.text, args.batch_size)
    resources = None if args.gpus_per_worker is None else {"GPU": args.gpus_per_worker}
    schedule = Schedule(every_steps=args.every_steps)
    with TrainerGroup(task, args.url, workers=args.workers, resources_per_worker=resources, schedule=schedule) as group:
        print(f"starting at step {group.restored.step} with world size {args.workers}")
        result = group.train(until_step=args.steps, on_progress=show_progress)
    print(f"step {result.step}, loss {result.metrics['loss']:.3f}, is at {result.checkpoint.path}")


if __name__ == "__main__":
    try:
        main()
    except CheckpointError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted: the same command resumes from the latest checkpoint", file=sys.stderr)
        sys.exit(130)
