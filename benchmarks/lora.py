"""What a checkpoint costs a LoRA fine-tuning: python benchmarks/lora.py --url /dev/shm/lora

The model is a Llama of 7B parameters with random weights, wrapped by PEFT. The peer is `dcp.async_save` of the adapter
and its optimizer state alone. Each contender's figures are one line of JSON. It needs a GPU, transformers and peft.
"""

import argparse
import json
import shutil
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from lost_time import mean_and_interval, next_number, quiet_collector
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

sys.path.insert(0, str(Path(__file__).parents[1]))
from ckpt_service import Checkpointer, Schedule, list_checkpoints
from ckpt_service.rank.saving.states import SaveState

WINDOW_STEPS = 3


class Lora:
    def __init__(self, layers, tokens):
        torch.set_default_dtype(torch.bfloat16)
        with torch.device("cuda"):
            llama = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers))
        torch.set_default_dtype(torch.float32)
        self.model = get_peft_model(llama, LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
        self.adapter = {name: item for name, item in self.model.named_parameters() if item.requires_grad}
        self.optimizer = torch.optim.AdamW(self.adapter.values(), lr=1e-4, fused=True)
        self.words = torch.randint(llama.config.vocab_size, (tokens // 1024, 1024), device="cuda")
        self.timed(3)

    def changing(self):
        return [*self.adapter.values(), *(item for state in self.optimizer.state.values() for item in state.values())]

    def timed(self, steps, at_boundary=lambda: None):
        began = time.perf_counter()
        for _ in range(steps):
            at_boundary()
            loss = self.model(self.words, labels=self.words).loss
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            loss.item()
        return time.perf_counter() - began


def save_window(job, start, at_boundary=lambda: None):
    """Time a window that begins with a save, and lasts until it is durable. `start` returns what tells that."""
    began = time.perf_counter()
    is_done = start()
    steps = 0
    call_s = time.perf_counter() - began
    while steps < WINDOW_STEPS or not is_done():
        if steps:
            job.timed(1, at_boundary)
        else:
            job.timed(1)
        steps += 1
    return time.perf_counter() - began, steps, call_s


def series(job, name, pairs, start, at_boundary=lambda: None):
    lost = []
    calls = []
    steps_s = []
    for number in range(pairs):
        control = []
        if number % 2:
            control = [job.timed(1) for _ in range(WINDOW_STEPS)]
        window_s, steps, call_s = save_window(job, start, at_boundary)
        control += [job.timed(1) for _ in range(steps - len(control))]
        lost.append(1000 * (window_s - sum(control)))
        calls.append(1000 * call_s)
        steps_s += control
    mean, interval = mean_and_interval(lost)
    figures = {"contender": name, "pairs": pairs, "step_ms": 1000 * statistics.median(steps_s), "lost_ms": mean}
    return figures | {
        "interval_ms": interval,
        "median_ms": statistics.median(lost),
        "call_ms": statistics.median(calls),
    }


def ours(job, url, pairs, is_scheduled):
    state = {"model": job.model, "optimizer": job.optimizer}
    period = 1000
    with Checkpointer(url, state, schedule=Schedule(every_steps=period), incremental=True) as ckpt:
        step = 0

        def start():
            nonlocal step
            step = period * next_number()
            if is_scheduled:
                ckpt.step(step)
            else:
                ckpt.save(step)
            save = ckpt._rank.saver.last
            return lambda: save.is_past(SaveState.UPLOADING)

        def at_boundary():
            nonlocal step
            if is_scheduled:
                step = ckpt.step(step + 1)

        job.timed(20)  # the buffers are prepared meanwhile
        quiet_collector()
        step_s = job.timed(WINDOW_STEPS) / WINDOW_STEPS
        window_s, steps, _ = save_window(job, start, at_boundary)
        name = "ours, scheduled" if is_scheduled else "ours, save()"
        figures = series(job, name, pairs, start, at_boundary)
        expected = [tensor.clone() for tensor in (*job.model.parameters(), *job.changing())]
        ckpt.save(period * next_number()).wait()
        torch._foreach_zero_([tensor.data for tensor in (*job.model.parameters(), *job.changing())])
        began = time.perf_counter()
        ckpt.restore()
        figures["restore_s"] = time.perf_counter() - began
    if not all(map(torch.equal, (*job.model.parameters(), *job.changing()), expected)):
        raise SystemExit("other values were restored than were saved")
    first, *later = (sum(file.stat().st_size for file in Path(info.path).iterdir()) for info in list_checkpoints(url))
    changing = sum(tensor.nbytes for tensor in job.changing())
    figures |= {"first_lost_ms": 1000 * (window_s - steps * step_s), "first_bytes": first, "changing_bytes": changing}
    return figures | {"most_later_bytes": max(later), "ratio": max(later) / changing}


def peer(job, url, pairs):
    def start():
        state = {"adapter": job.adapter, "optimizer": job.optimizer.state_dict()}
        return dcp.async_save(state, checkpoint_id=f"{url}/{next_number()}", no_dist=True).done

    save_window(job, start)
    return series(job, "dcp.async_save, adapter alone", pairs, start)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", required=True, help="a local folder, which is made and removed")
    parser.add_argument("--pairs", type=int, default=16)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=4096, help="in a step")
    args = parser.parse_args()
    job = Lora(args.layers, args.tokens)
    for contend in (
        lambda: ours(job, args.url, args.pairs, is_scheduled=True),
        lambda: ours(job, args.url, args.pairs, is_scheduled=False),
        lambda: peer(job, args.url, max(args.pairs // 4, 2)),
    ):
        Path(args.url).mkdir(parents=True)
        try:
            print(json.dumps(contend()), flush=True)
        finally:
            shutil.rmtree(args.url)


if __name__ == "__main__":
    main()
