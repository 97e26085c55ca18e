"""Loss curves of a small language model, with and without poisoned batches, for spikes.py to judge.

python benchmarks/loss_curves.py curves.jsonl --first-seed 100 --processes 12

A transformer of 3 million parameters learns Python's standard library byte by byte. Now and then a copy of the run is
given a burst of poisoned batches and trains on. Its loss on held-out text, beside that of the clean run at the same
step, says how much harm is left.
"""

import argparse
import copy
import itertools
import json
import math
import multiprocessing
import random
import sysconfig
from pathlib import Path

import torch
from torch import nn

CONTEXT = 128
WIDTH = 256
WARM_UP_STEPS = 200
# A poisoned copy trains for this many steps, which include its burst.
EPISODE_STEPS = 50
# Each has a kind of text, a number of batches, and a factor for their updates. Adam bounds the harm of bad text alone,
# so some take a step that is too long, as an unstable run does.
POISONS = [
    *itertools.product(["random bytes", "one byte"], [1, 4, 16], [1]),
    *itertools.product(["random bytes", "sound"], [1], [10, 30, 100]),
]
RECIPES = [
    {"batch": batch, "rate": rate, "clips": clips, "shuffles": shuffles}
    for batch, (rate, clips), shuffles in itertools.product(
        [8, 64], [(5e-4, True), (2e-3, True), (2e-3, False)], [True, False]
    )
]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.places = nn.Embedding(CONTEXT, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 4, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 256)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(CONTEXT))

    def forward(self, text):
        hidden = self.layers(self.tokens(text[:, :-1]) + self.places.weight, self.mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), text[:, 1:].flatten())


class Training:
    def __init__(self, recipe, steps, device):
        self.recipe = recipe
        self.steps = steps
        self.model = Model().to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), betas=(0.9, 0.95), fused=True)

    def step(self, number, batch, overshoot=1):
        decay = 0.55 + 0.45 * math.cos(math.pi * number / self.steps)
        self.optimizer.param_groups[0]["lr"] = overshoot * self.recipe["rate"] * min(number / WARM_UP_STEPS, decay)
        loss = self.model(batch)
        loss.backward()
        if self.recipe["clips"]:
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    @torch.no_grad()
    def held_out_loss(self, text):
        return self.model(text).item()


def library(seed, device):
    """Give its files in a random order, cut into samples."""
    root = Path(sysconfig.get_path("stdlib"))
    files = sorted(path for path in root.rglob("*.py") if not {"site-packages", "dist-packages"} & set(path.parts))
    random.Random(seed).shuffle(files)
    text = torch.frombuffer(bytearray(b"".join(path.read_bytes() for path in files)), dtype=torch.uint8)
    return text.to(device).unfold(0, CONTEXT + 1, CONTEXT)


def poisoned(batch, kind):
    if kind == "sound":
        return batch
    if kind == "random bytes":
        return torch.randint_like(batch, 256)
    return torch.full_like(batch, 255)


def curves(seed, recipe, steps, device):
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("high")
    torch.manual_seed(seed)
    samples = library(seed, device)
    held_out_count = len(samples) // 20
    held_out = samples[: held_out_count : max(1, held_out_count // 256)].long()
    samples = samples[held_out_count:]
    if recipe["shuffles"]:
        samples = samples[torch.randperm(len(samples))]

    def batch_at(number):
        return samples[torch.arange(number * recipe["batch"], (number + 1) * recipe["batch"]) % len(samples)].long()

    starts = random.Random(seed).sample(range(EPISODE_STEPS, steps - EPISODE_STEPS), 2 * len(POISONS))
    poisons = dict(zip(starts, itertools.cycle(POISONS), strict=False))
    training = Training(recipe, steps, device)
    losses = []
    episodes = {}
    for number in range(1, steps + 1):
        if number in poisons:
            kind, burst, overshoot = poisons[number]
            branch = copy.deepcopy(training)
            batches = [batch_at(number + later) for later in range(EPISODE_STEPS)]
            batches[:burst] = [poisoned(batch, kind) for batch in batches[:burst]]
            branch_losses = [branch.step(number, batches[0], overshoot)]
            branch_losses += [branch.step(number + later, batches[later]) for later in range(1, EPISODE_STEPS)]
            episodes[number] = {
                "start": number,
                "kind": kind,
                "burst": burst,
                "overshoot": overshoot,
                "losses": torch.stack(branch_losses).tolist(),
                "held_out": branch.held_out_loss(held_out),
            }
        losses.append(training.step(number, batch_at(number)))
        if episode := episodes.get(number - EPISODE_STEPS + 1):
            episode["clean_held_out"] = training.held_out_loss(held_out)
    return {"seed": seed, **recipe, "losses": torch.stack(losses).tolist(), "episodes": list(episodes.values())}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=2, help="runs of each recipe")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--processes", type=int, default=1)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    runs = [(seed, recipe, args.steps, device) for seed, recipe in enumerate(RECIPES * args.seeds, args.first_seed)]
    with multiprocessing.get_context("spawn").Pool(args.processes) as pool, args.out.open("w") as out:
        for pending in [pool.apply_async(curves, run) for run in runs]:
            print(json.dumps(pending.get()), file=out, flush=True)


if __name__ == "__main__":
    main()
