"""Several objects that are parts of one whole, under the names that they have in it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from ckpt_service.errors import CheckpointError
from ckpt_service.source import Rename


class Component(NamedTuple):
    value: Any
    renames: tuple[Rename, ...] = ()  # from the innermost

    def global_name(self, name: str) -> str:
        for rename in self.renames:
            name = renamed(name, rename)
        return name


class Parts:
    """Lists modules, or optimizers, that are parts of one whole, such as a rank's pipeline stages.

    Args:
        objects: The parts. Their names are merged, with each other's and with those that other ranks list under the
            same key. A part may be a `Parts` itself, to have a `rename` of its own. Other objects with a state dict,
            such as a scheduler for each optimizer, must all have the same state, which is stored once.
        rename: Maps a module's local names to those of the whole: a dict of the starts of names, or a function of the
            whole name. An optimizer takes its names from its modules.
    """

    def __init__(self, *objects: Any, rename: Rename | None = None) -> None:
        if isinstance(rename, Mapping) and all(isinstance(name, str) for name in (*rename, *rename.values())):
            rename = dict(rename)
        elif not (rename is None or callable(rename)):
            raise CheckpointError(f"rename must be a function, or map strings to strings, not {rename!r:.80}")
        self._components = [component for item in objects for component in components_of(item)]
        if rename is not None:
            self._components = [Component(value, (*renames, rename)) for value, renames in self._components]
        values = [component.value for component in self._components]
        kinds = {(isinstance(value, nn.Module), isinstance(value, Optimizer)) for value in values}
        if len(kinds) != 1 or not all(hasattr(value, "load_state_dict") for value in values):
            found = ", ".join(type(value).__name__ for value in values) or "nothing"
            raise CheckpointError(f"Parts takes modules, or optimizers, as in Parts(*stages), and was given {found}")


def components_of(value: Any) -> list[Component]:
    if isinstance(value, Parts):
        return value._components
    return [Component(value)]


def is_module(value: Any) -> bool:
    return isinstance(components_of(value)[0].value, nn.Module)


def optimizers_of(value: Any) -> list[Optimizer]:
    return [component.value for component in components_of(value) if isinstance(component.value, Optimizer)]


def renamed(name: str, rename: Rename | None) -> str:
    if not isinstance(rename, Mapping):
        new = name if rename is None else rename(name)
        if not isinstance(new, str):
            raise CheckpointError(f"rename must return a string, and returned {new!r:.80} for {name}")
        return new
    # The longest key wins. It must be the whole name, or its first parts.
    for old in sorted(rename, key=len, reverse=True):
        stem = old.rstrip(".")
        new = rename[old].rstrip(".")
        if not stem or name == stem or name.startswith(f"{stem}."):
            return ".".join(filter(None, (new, name.removeprefix(stem).lstrip("."))))
    return name
