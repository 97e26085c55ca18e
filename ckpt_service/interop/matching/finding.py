"""Which part of a foreign checkpoint is meant for which key of the state."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np

from ckpt_service.errors import CheckpointError, MismatchError, abbreviate
from ckpt_service.interop.formats.lazy import LazyTensor, Unbuilt

Path = tuple[Any, ...]

_MAX_DEPTH = 4
USUAL_MODEL = ("model", "state_dict", "model_state_dict", "model_state", "module", "net", "network", "weights")
USUAL_OPTIMIZER = ("optimizer", "optim", "opt", "optimizer_state_dict", "optimizer_state", "optimizer_states")
USUAL_SCHEDULER = ("scheduler", "lr_scheduler", "lr_schedulers", "scheduler_state_dict", "lr_scheduler_state_dict")
USUAL_SCALER = ("scaler", "grad_scaler", "scaler_state_dict", "amp_scaler", "MixedPrecision")
STEPS = ("global_step", "global_steps", "step", "steps", "iteration", "iter_num", "iter")


def format_name(path: Path) -> str:
    return ".".join(map(str, path))


def title(path: Path) -> str:
    """The last key of a path that is not a place in a list."""
    return next((key for key in reversed(path) if isinstance(key, str)), "")


def as_step(item: Any) -> int | None:
    """Read a whole number that may be a step, be it an integer, a float, text, or a tensor or array of one element."""
    if isinstance(item, LazyTensor) and item.numel == 1:
        item = item.number()
    if isinstance(item, np.ndarray | np.generic) and item.size == 1:
        item = item.item()
    if isinstance(item, bool) or not isinstance(item, int | float | str):
        return None
    try:
        number = Decimal(item)
    except InvalidOperation:
        return None
    if number.is_finite() and 0 <= number < 2**63 and number == int(number):
        return int(number)
    return None


def is_optimizer(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("param_groups"), list)


def as_model(item: Any) -> dict[str, Any] | None:
    """Give the state dict that a value is, or that of a module which was pickled whole."""
    if isinstance(item, Unbuilt):
        return dict(_module_tensors(item, "")) or None
    if not isinstance(item, dict) or is_optimizer(item) or not all(isinstance(name, str) for name in item):
        return None
    own = [value for name, value in item.items() if not name.endswith("_extra_state")]
    if any(isinstance(value, dict | list | Unbuilt) and _holds_state(value) for value in own):
        return None
    if 2 * sum(isinstance(value, LazyTensor) for value in own) > len(own):
        return item
    return None


def _holds_state(item: Any) -> bool:
    if isinstance(item, list):
        return any(map(_holds_state, item[:8]))
    return is_optimizer(item) or bool(as_model(item))


def _module_tensors(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    fields = {}
    if isinstance(module, Unbuilt) and isinstance(module.state, dict):
        fields = module.state
    transient = fields.get("_non_persistent_buffers_set", ())
    for name, tensor in (*fields.get("_parameters", {}).items(), *fields.get("_buffers", {}).items()):
        if tensor is not None and name not in transient:
            yield prefix + name, tensor
    for name, child in fields.get("_modules", {}).items():
        yield from _module_tensors(child, f"{prefix}{name}.")


class Finder:
    """Finds the part of a file that belongs under a state key. `path` names the checkpoint in errors."""

    def __init__(self, tree: Any, path: str) -> None:
        self._tree = tree
        self._path = path
        self.models: dict[Path, dict[str, Any]] = {}
        self.optimizers: dict[Path, dict[str, Any]] = {}
        self.others: dict[Path, Any] = {}  # whatever lies beside those
        self._sort(tree, ())

    def step(self) -> tuple[str, int] | None:
        for name in STEPS:
            for path, item in self.others.items():
                if path[-1:] == (name,) and (step := as_step(item)) is not None:
                    return format_name(path), step
        return None

    def at(self, dotted: str) -> tuple[Path, Any]:
        """Follow a path that the user gave. It may end inside the names of a state dict."""
        path: Path = ()
        item = self._tree
        left = dotted
        while left:
            item = as_model(item) or item
            keys = _keys_of(item)
            key = max(
                (key for key in keys if f"{left}.".startswith(f"{key}.")), key=lambda key: len(str(key)), default=None
            )
            if key is None:
                inside = {
                    name.removeprefix(f"{left}."): item[name] for name in keys if str(name).startswith(f"{left}.")
                }
                if not inside:
                    raise MismatchError(
                        f"{self._path} has no {dotted!r}; at {format_name(path) or 'the top'} it has "
                        f"{abbreviate(keys, 20)}"
                    )
                return (*path, left), inside
            path = (*path, key)
            item = item[key]
            left = left[len(str(key)) + 1 :]
        return path, item

    def choose(
        self, key: str, among: Mapping[Path, Any], usual: tuple[str, ...], is_only: bool, fits: Callable[[Any], bool]
    ) -> Path | None:
        """Choose a part by its name, then by the usual names, then as the only one that `fits`.

        The last two go only for a key that `is_only` of its kind in the state, or has a usual name itself.
        """
        tests: list[Callable[[Path], bool]] = [
            lambda path: title(path) == key,
            lambda path: title(path) in (f"{key}_state_dict", f"{key}_state"),
        ]
        if is_only or key in usual:
            if usual is USUAL_MODEL:  # with Lightning's WeightAveraging, "state_dict" is the average
                tests.append(lambda path: title(path) == "current_model_state")
            # The usual name would give a key such as "ema" the plain weights that lie beside the right ones.
            if key in usual or sum(map(fits, among.values())) <= 1:
                tests.append(lambda path: title(path) in usual or not path)
            tests.append(lambda path: fits(among[path]))
        for test in tests:
            found = list(filter(test, among))
            found = [path for path in found if fits(among[path])] or found
            if len(found) > 1:
                raise CheckpointError(
                    f"{self._path} has several candidates for {key!r}: {abbreviate(map(format_name, found))}. "
                    "Choose one with "
                    f"Source(path, keys={{{key!r}: {format_name(found[0])!r}}})"
                )
            if found:
                return found[0]
        return None

    def _sort(self, item: Any, path: Path) -> None:
        if is_optimizer(item):
            self.optimizers[path] = item
        elif model := as_model(item):
            self.models[path] = model
        elif (
            len(path) < _MAX_DEPTH
            and isinstance(item, dict | list)
            and (not path or _leads_to_state(item, _MAX_DEPTH - len(path)))
        ):
            for key, inner in _children(item):
                self._sort(inner, (*path, key))
        elif isinstance(item, list) and title(path) == "lr_schedulers":
            self.others.update({(*path, at): inner for at, inner in enumerate(item)})
        else:
            self.others[path] = item


def _leads_to_state(item: Any, depth: int) -> bool:
    if depth <= 0:
        return False
    return any(
        is_optimizer(inner) or as_model(inner) or _leads_to_state(inner, depth - 1) for _, inner in _children(item)
    )


def _children(item: Any) -> Iterable[tuple[Any, Any]]:
    """Give what a dict or a list holds, each with its key."""
    if isinstance(item, dict):
        return item.items()
    if isinstance(item, list):
        return enumerate(item)
    return ()


def _keys_of(item: Any) -> Sequence[Any]:
    if isinstance(item, dict):
        return list(item)
    if isinstance(item, list | tuple):
        return range(len(item))
    return ()
