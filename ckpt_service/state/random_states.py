"""The global random generators of Python, NumPy and torch, which every rank saves for itself."""

import functools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from ckpt_service.format.envelope import parsing
from ckpt_service.format.layout import RANDOM_STATES
from ckpt_service.state import codec
from ckpt_service.state.pieces import Agreement, Description
from ckpt_service.state.plan import Plan


def capture() -> dict[str, Any]:
    states = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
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


def describe(description: Description) -> None:
    codec.add_value(description, RANDOM_STATES, capture(), ("random states",), Agreement.OWN)


def plan_restore(plan: Plan) -> Callable[[], None] | None:
    """Return what sets this rank's generators, to be called last: loading other state may draw."""
    saved = plan.saved
    if RANDOM_STATES not in saved.values:
        plan.note("not in the checkpoint, and left as they are", "random states")
        return None
    is_new = plan.rank >= saved.world_size
    data = saved.rank_values(RANDOM_STATES, [0 if is_new else plan.rank])[0] or b""
    if is_new:
        plan.note("random states were derived afresh", f"ranks {saved.world_size} and up")
        return functools.partial(_seed, xxh3_64_intdigest(data, seed=plan.rank))
    states = codec.decode(data, saved.path, cpu=True)
    with parsing(saved.path):
        _check(states)
    return functools.partial(put_back, states)


def _check(states: dict[str, Any]) -> None:
    """They are set last, when it is too late to refuse them."""
    random.Random(0).setstate(states["python"])
    numpy = states["numpy"]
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
