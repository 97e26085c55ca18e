"""The global random generators of Python, NumPy and torch, which every rank saves for itself."""

import functools
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from ckpt_service.errors import abbreviate
from ckpt_service.format.envelope import parsing
from ckpt_service.format.layout import RANDOM_STATES
from ckpt_service.state.pieces import Agreement, Description
from ckpt_service.state.restore_plan import RestorePlan
from ckpt_service.state.values import codec


def capture() -> dict[str, Any]:
    states = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False), "torch": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()
    return states


def put_back(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if "cuda" in states and torch.cuda.is_available():
        torch.cuda.set_rng_state(states["cuda"])


@contextmanager
def preserved() -> Iterator[None]:
    """Undo whatever the block draws."""
    states = capture()
    try:
        yield
    finally:
        put_back(states)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the CPU's generators for the block, and put them back after it."""
    python = random.getstate()
    numpy = np.random.get_state(legacy=False)
    cpu = torch.get_rng_state()
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        put_back({"python": python, "numpy": numpy, "torch": cpu})


def describe(description: Description) -> None:
    """Add the generators' states, after the tensors, since those need not be on the current device."""
    states = capture()
    if devices := _cuda_devices(description.devices):
        states["cuda_devices"] = [torch.cuda.get_rng_state(device) for device in devices]
    codec.add_value(description, RANDOM_STATES, states, ("random states",), Agreement.OWN)


def plan_restore(plan: RestorePlan) -> Callable[[], None] | None:
    """Return what sets this rank's generators, to be called last: loading other state may draw."""
    saved = plan.saved
    if RANDOM_STATES not in saved.values:
        plan.note("not in the checkpoint, and left as they are", "random states")
        return None
    is_new = plan.rank >= saved.world_size
    saved_rank = 0 if is_new else plan.rank
    data = saved.rank_values(RANDOM_STATES, [saved_rank])[0] or b""
    if is_new:
        plan.note("random states were derived afresh", f"ranks {saved.world_size} and up")
        return functools.partial(_seed, xxh3_64_intdigest(data, seed=plan.rank))
    states = codec.decode(data, saved.path, cpu=True)
    with parsing(saved.path):
        _check(states)
    devices = _cuda_devices({read.shard.tensor.device for read in plan.reads})
    stored = states.get("cuda_devices", [])
    if "cuda_devices" not in states and "cuda" in states:
        stored = [states["cuda"]]
    if stored and len(devices) > len(stored):
        plan.note(
            "random states that were saved for fewer GPUs, and are left as they are", abbreviate(devices[len(stored) :])
        )

    def finish() -> None:
        put_back(states)
        for state, device in zip(stored, devices, strict=False):
            torch.cuda.set_rng_state(state, device)

    return finish


def _cuda_devices(devices: Iterable[torch.device]) -> list[torch.device]:
    return sorted((device for device in devices if device.type == "cuda"), key=attrgetter("index"))


def _check(states: dict[str, Any]) -> None:
    """Check the states now, since they are set when it is too late to refuse them."""
    random.Random(0).setstate(states["python"])
    numpy = states["numpy"]
    if not all(state.dtype is torch.uint8 for state in states.get("cuda_devices", ())):
        raise ValueError("a GPU's random state is not bytes")
    # NumPy takes any position, and then reads from it.
    if numpy["bit_generator"] == "MT19937" and not 0 <= numpy["state"]["pos"] <= len(numpy["state"]["key"]) == 624:
        raise ValueError("NumPy's random state is out of range")
    with preserved():
        np.random.set_state(numpy)
    try:
        torch.Generator().set_state(states["torch"])
    except RuntimeError as error:
        raise ValueError(str(error)) from error


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    torch.manual_seed(seed)
