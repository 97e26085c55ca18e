"""From the names that a checkpoint gives a model's tensors to those of the model being restored."""

from collections import Counter
from collections.abc import Callable, Collection

from ckpt_service.errors import CheckpointError
from ckpt_service.source import Rename
from ckpt_service.state.modules.tree import without_wrappers
from ckpt_service.state.parts import renamed


def new_names(
    names: Collection[str], rename: Rename | None, target: Collection[str] | None, note: Callable[[str], None]
) -> dict[str, str]:
    """Drop wrappers' names, apply `rename`, then resolve a prefix that all share against `target`."""
    found = {name: renamed(without_wrappers(name), rename) for name in names}
    if target is not None:
        dropped, added = _best_prefixes(list(found.values()), target)
    else:
        is_ddp = rename is None and all(name.startswith("module.") for name in found.values())
        dropped = "module." if is_ddp else ""
        added = ""
    if found and (dropped or added):
        note(f"read the prefix {dropped!r} of every name as {added!r}")
    found = {old: added + new.removeprefix(dropped) for old, new in found.items()}
    for new, count in Counter(found.values()).items():
        if count > 1:
            raise CheckpointError(f"several saved tensors would be called {new}: correct Source(rename=...)")
    return found


def _best_prefixes(names: list[str], target: Collection[str]) -> tuple[str, str]:
    """The smallest change that matches the most names. So a real child called `module` is left alone."""
    wanted = set(target)

    def rank(prefixes: tuple[str, str]) -> tuple[int, int]:
        dropped, added = prefixes
        return -sum(added + name.removeprefix(dropped) in wanted for name in names), len(dropped) + len(added)

    changes = [(dropped, "") for dropped in _shared_prefixes(names)] + [
        ("", added) for added in _shared_prefixes(list(target))
    ]
    return min(changes, key=rank)


def _shared_prefixes(names: list[str]) -> list[str]:
    prefixes = [""]
    if not names:
        return prefixes
    for part in names[0].split(".")[:-1]:
        if not all(name.startswith(f"{prefixes[-1]}{part}.") for name in names):
            break
        prefixes.append(f"{prefixes[-1]}{part}.")
    return prefixes
