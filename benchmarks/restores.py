"""Restores for compare.py: the first of a new process, and that of the weights alone."""

import importlib.util
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

sys.path.insert(0, str(Path(__file__).parents[1]))
from workload import Workload

from ckpt_service import Checkpointer


def in_new_process(*arguments):
    return float(subprocess.check_output([sys.executable, __file__, *map(str, arguments)]).split()[-1])


def first_restore_s(name, path, model, layers, width, fingerprint):
    """Into a model that has not trained, and an optimizer with no state. Opening the Checkpointer is left out."""
    workload = Workload(int(layers), int(width), is_trained=False, model=model)
    if name == "DCP":
        began = time.perf_counter()
        state = dict(zip(workload.state, get_state_dict(workload.model, workload.optimizer), strict=True))
        dcp.load(state, checkpoint_id=path)
        set_state_dict(
            workload.model, workload.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        seconds = time.perf_counter() - began
    else:
        with Checkpointer(f"{Path(path).parents[1]}-again", workload.state) as ckpt:
            began = time.perf_counter()
            ckpt.restore(path)
            seconds = time.perf_counter() - began
    if workload.fingerprint() != int(fingerprint):
        raise SystemExit("other values were restored than were saved")
    torch.distributed.destroy_process_group()
    return seconds


def weights(workload, ours, file, repeats):
    """Yield each reader's seconds to fill the live model from a disk, with the page cache emptied and with it warm."""
    live = {name: tensor.to_local() for name, tensor in workload.model.state_dict().items()}
    expected = {name: tensor.clone() for name, tensor in live.items()}
    safetensors.torch.save_file(live, file)
    os.sync()

    def by_safetensors():
        with safetensors.safe_open(file, "pt", str(workload.device)) as opened:
            for name, tensor in live.items():
                tensor.copy_(opened.get_tensor(name))

    def by_instanttensor():
        import instanttensor

        with instanttensor.safe_open(file, framework="pt", device=0) as opened:
            for name, tensor in opened.tensors():
                live[name].copy_(tensor)

    def seconds(read, is_cold):
        torch._foreach_zero_(list(live.values()))
        if is_cold:
            for path in (file, *Path(ours.path).iterdir()):
                with open(path) as opened:
                    os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        began = time.perf_counter()
        read()
        next(iter(live.values())).sum().item()  # waits for the copies
        took_s = time.perf_counter() - began
        if not all(torch.equal(tensor, expected[name]) for name, tensor in live.items()):
            raise SystemExit("other values were restored than were saved")
        return took_s

    readers = {ours.name: lambda: ours.ckpt.restore(ours.path, only=["model"]), "safetensors": by_safetensors}
    if workload.on_gpu and importlib.util.find_spec("instanttensor"):
        readers["InstantTensor"] = by_instanttensor
    for name, read in readers.items():
        cold, warm = zip(*((seconds(read, True), seconds(read, False)) for _ in range(repeats)), strict=True)
        yield name, {"cold_s": statistics.median(cold), "warm_s": statistics.median(warm)}
    os.unlink(file)


if __name__ == "__main__":
    print(first_restore_s(*sys.argv[1:]))
