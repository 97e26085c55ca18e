"""The option records of the public interface, validated when built."""

import numbers
import signal
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, TypeVar

from ckpt_service.errors import CheckpointError
from ckpt_service.format import Kind

MIN_HOST_BYTES = 256 << 10
SIGNALS = signal.SIGTERM, signal.SIGUSR1

Option = TypeVar("Option")


def whole_number(name: str, value: object, minimum: int) -> int:
    """Return `value` as an int, or refuse it by `name`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not minimum <= int(value) < 2**63:
        raise CheckpointError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return int(value)


def seconds(name: str, value: object) -> float:
    """Return `value` as a finite, positive float, or refuse it by `name`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < 1e9:
        raise CheckpointError(f"{name} must be a positive number of seconds, not {value!r}")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise CheckpointError(f"{name} must be True or False, not {value!r}")
    return value


def chosen_buffers(buffers: object) -> str | None:
    """Check a `buffers=` argument."""
    if buffers is None or (isinstance(buffers, str) and buffers in ("saved", "live")):
        return buffers
    raise CheckpointError(f"buffers must be 'saved' or 'live', not {buffers!r:.60}")


def chosen_on_hang(on_hang: object) -> str:
    """Check an `on_hang=` argument."""
    if isinstance(on_hang, str) and on_hang in ("warn", "exit"):
        return on_hang
    raise CheckpointError(f"on_hang must be 'warn' or 'exit', not {on_hang!r:.60}")


def signal_numbers(signals: Iterable[int]) -> tuple[int, ...]:
    """Return `signals` as numbers, or refuse one that cannot be caught."""
    catchable = set(signal.Signals) - {signal.SIGKILL, signal.SIGSTOP}
    given: tuple[Any, ...] = tuple(signals) if isinstance(signals, Iterable) else (None,)
    if not all(isinstance(number, int) and number in catchable for number in given):
        raise CheckpointError(
            f"signals must list signals that can be caught, such as [signal.SIGTERM], not {signals!r}"
        )
    return tuple(sorted(set(map(int, given))))


class Best(NamedTuple):
    """The checkpoint that a metric ranks first. With no `metric`, it is that of the run's `Keep`."""

    metric: str | None = None
    mode: str | None = None


# A step, the best checkpoint, or with None the latest.
Step = int | Best | None


def chosen_step(step: object, metric: str | None = None, mode: str | None = None) -> Step:
    """Check a `step=` argument."""
    if isinstance(step, Best):
        return step
    if isinstance(step, str) and step == "best":
        Keep(best=1, metric=metric or "", mode=mode or "min")
        return Best(metric, mode)
    if metric or mode:
        raise CheckpointError('a metric and a mode go only with step="best"')
    if isinstance(step, str):
        raise CheckpointError(f'step must be a whole number or "best", not {step!r}')
    if step is None:
        return None
    return whole_number("step", step, 0)


def state_keys(only: Iterable[str] | None) -> tuple[str, ...] | None:
    """Normalise an `only=` argument; one key may be given bare."""
    if only is None:
        return None
    keys: tuple[Any, ...] = (only,)
    if isinstance(only, Iterable) and not isinstance(only, str):
        keys = tuple(only)
    if not keys or not all(isinstance(key, str) for key in keys):
        raise CheckpointError(f"only must list at least one state key, such as ['model'], not {only!r}")
    return tuple(sorted(set(keys)))


def data_keys(skip_data: Iterable[str]) -> tuple[str, ...]:
    """Normalise a `skip_data=` argument; one key may be given bare."""
    keys: tuple[Any, ...] = (skip_data,)
    if isinstance(skip_data, Iterable) and not isinstance(skip_data, str):
        keys = tuple(skip_data)
    if not are_strings(keys):
        raise CheckpointError(f"skip_data must list state keys, such as ['loader'], not {skip_data!r:.60}")
    return tuple(sorted(set(keys)))


def as_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """Numbers and one-element tensors, as floats."""
    if metrics is not None and not isinstance(metrics, Mapping):
        raise CheckpointError(f"metrics must be a dict such as {{'loss': loss}}, not a {type(metrics).__name__}")
    floats = {}
    for name, value in (metrics or {}).items():
        try:
            if not isinstance(name, str) or isinstance(value, str | bytes):
                raise TypeError
            floats[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise CheckpointError(
                f"metrics must map names to single numbers, and {name!r}: {value!r:.60} does not"
            ) from None
    return floats


def option(name: str, value: Option | None, kind: type[Option]) -> Option:
    """Return `value`, which must be a `kind`, or the default one."""
    if value is not None and not isinstance(value, kind):
        raise CheckpointError(f"{name} must be a {kind.__name__}, not {value!r}")
    if value is not None:
        return value
    return kind()


@dataclass(frozen=True)
class Schedule:
    """Says when `Checkpointer.step` saves. A save is due when any of these says so.

    Args:
        every_steps: Save at each multiple of this many steps.
        every_s: Save this many seconds after the last save.
        memory_every_steps: Take a snapshot, which stays in host memory, at each multiple of this many steps.
        kind: "sharded" or "local", as for `Checkpointer.save`.
        max_failures: A save that fails or has diverged logs a warning. This many in a row raise an error.
        overhead: Save as often as this share of the training time pays for, such as 0.01. It goes by what saves have
            been measured to cost, and never saves faster than storage can take.
    """

    every_steps: int | None = None
    every_s: float | None = None
    memory_every_steps: int | None = None
    kind: str = "sharded"
    max_failures: int = 3
    _: KW_ONLY
    overhead: float | None = None

    def __post_init__(self) -> None:
        for name in ("every_steps", "memory_every_steps"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), 1)
        if self.every_s is not None:
            seconds("every_s", self.every_s)
        if self.overhead is not None and not (isinstance(self.overhead, numbers.Real) and 0 < self.overhead < 1):
            raise CheckpointError(f"overhead must be a share between 0 and 1, such as 0.01, not {self.overhead!r}")
        whole_number("max_failures", self.max_failures, 1)
        Kind.parse(self.kind)


@dataclass(frozen=True)
class Keep:
    """Says which checkpoints a run keeps. It keeps each one that any of these names, and always the latest.

    Only good checkpoints count: those that have not diverged, and are not known to be damaged.

    Args:
        last: Keep this many, counting back from the latest.
        every_steps: Keep the first checkpoint at or after each multiple of this many steps.
        best: Keep this many of those with the best `metric`.
        metric: The name of a metric that all ranks pass to `step` or `save`. A score that ranks among the best makes
            `step` save, even if no save is due.
        mode: "min" if the lowest value is best, or "max" if the highest is.
    """

    last: int | None = None
    every_steps: int | None = None
    best: int | None = None
    metric: str | None = None
    mode: str = "min"

    def __post_init__(self) -> None:
        for name in ("last", "every_steps", "best"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), 1)
        if (self.best is None) != (self.metric is None) or not isinstance(self.metric, str | None):
            raise CheckpointError("best goes with the name of a metric, as in Keep(best=2, metric='loss')")
        if self.mode not in ("min", "max"):
            raise CheckpointError(f"mode must be 'min' or 'max', not {self.mode!r}")

    @property
    def keeps_all(self) -> bool:
        return not (self.last or self.every_steps or self.best)


@dataclass(frozen=True)
class Rollback:
    """Has `Checkpointer.step` take all ranks back to a good state when a save has diverged, or `metric` spikes.

    Args:
        skip_data: The state keys that are not taken back, such as a loader's. So no batch is seen again.
        metric: The name of a metric that is passed to `step`, such as the training loss. It should fall or stay level.
        max_tries: How many times to go back, further each time, for trouble that the run does not get past. Then
            `step` raises.
        threshold: A reading is high if it lies this many times the metric's recent spread above its recent level.
        patience: A rise is a spike once it has had this many high readings.
    """

    skip_data: Sequence[str] = ()
    metric: str | None = None
    max_tries: int = 3
    _: KW_ONLY
    threshold: float = 8
    patience: int = 8

    def __post_init__(self) -> None:
        object.__setattr__(self, "skip_data", data_keys(self.skip_data))
        if not isinstance(self.metric, str | None) or self.metric == "":
            raise CheckpointError(f"metric must be the name of one, such as 'loss', not {self.metric!r:.60}")
        whole_number("max_tries", self.max_tries, 1)
        whole_number("patience", self.patience, 1)
        if not (isinstance(self.threshold, numbers.Real) and 2 <= self.threshold < 1e9):
            raise CheckpointError(f"threshold must be a number of at least 2, not {self.threshold!r:.60}")


@dataclass(frozen=True)
class Staging:
    """Says how each rank copies its shard to host memory.

    Args:
        overlap: Copy during the next forward and backward pass. If false, the copy ends before a save returns.
        host_bytes: The most host memory that a rank may use. By default that is the size of its shard, or about five
            times as much with snapshots.
        gpu_bytes: Pass up to this much of the shard through spare GPU memory, so that a short step need not wait for
            the copy to the host.
        linger_s: How long the snapshots of a job that has died stay in memory, for the next job to resume from.
    """

    overlap: bool = True
    host_bytes: int | None = None
    gpu_bytes: int = 0
    _: KW_ONLY
    linger_s: float = 300

    def __post_init__(self) -> None:
        seconds("linger_s", self.linger_s)
        whole_number("gpu_bytes", self.gpu_bytes, 0)
        if self.host_bytes is not None:
            whole_number("host_bytes", self.host_bytes, MIN_HOST_BYTES)


def are_strings(items: Iterable[object]) -> bool:
    return all(isinstance(item, str) for item in items)
