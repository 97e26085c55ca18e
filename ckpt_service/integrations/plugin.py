"""What the plug-ins share."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from ckpt_service.errors import CheckpointError, abbreviate
from ckpt_service.format import Entry, Saved
from ckpt_service.format.envelope import parsing
from ckpt_service.integrations.structure import Structure
from ckpt_service.options import Rollback
from ckpt_service.protocol import Settings
from ckpt_service.rank.checkpointer import default_transport
from ckpt_service.rank.handle import RankHandle
from ckpt_service.rank.hooks import Hooks
from ckpt_service.state.entries import State
from ckpt_service.state.per_rank import PerRank
from ckpt_service.state.values import codec
from ckpt_service.storage.run import Candidate

log = logging.getLogger("ckpt_service")

_STRUCTURE = "structure"


class Accessors(NamedTuple):
    """Two functions as an object with a state dict."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], None]


def loop_state(get: Callable[[], Any], put: Callable[[Any], None]) -> PerRank:
    """Stand for a framework's own records. Each rank has its own, and on another number of ranks all get rank 0's."""
    return PerRank(Accessors(get, put), on_resize=lambda saved, _rank, _world_size: saved[0])


class PluginHooks(Hooks):
    """Fits a plug-in's state to the checkpoint that is being restored.

    Args:
        state: The job's. This adds a key to it for the `structure`, if there is one.
        optional: Keys that a checkpoint need not have, each with the warning for one that lacks it.
    """

    def __init__(self, state: State, optional: Mapping[str, str], structure: Structure | None = None) -> None:
        self._state = state
        self._warnings = dict(optional)
        self._structure = structure
        self.patches = ExitStack()  # of the framework's objects, which are undone at the close
        if structure:
            state[_STRUCTURE] = loop_state(structure.state_dict, lambda _: None)  # `planning` has loaded it
            self._warnings[_STRUCTURE] = ""

    @contextmanager
    def planning(self, saved: Saved, rank: int, undo: ExitStack, candidate: Candidate) -> Iterator[None]:
        if self._structure and saved.entries.get(_STRUCTURE) is Entry.PER_RANK:
            saved_rank = rank if rank < saved.world_size else 0
            (data,) = saved.rank_values((_STRUCTURE,), [saved_rank])
            with parsing(saved.path):
                self._structure.adopt(codec.decode(data or b"", saved.path), undo)
        lacking = {key: self._state.pop(key) for key in self._warnings if key not in saved.entries}
        try:
            yield
        finally:
            self._state.update(lacking)
        for key in lacking:
            if self._warnings[key] and rank == 0:
                log.warning("%s has no %s, so %s", saved.path, key, self._warnings[key])

    def after_close(self) -> None:
        self.patches.close()


def open_rank(
    url: str | os.PathLike[str], state: State, options: Mapping[str, Any], hooks: Hooks | None = None, **more: Any
) -> RankHandle:
    """Join a job on all ranks. `options` are those of `Checkpointer`, and `more` are fields of `Settings`."""
    options = dict(options)
    init_from = options.pop("init_from", None)
    group = options.pop("process_group", None)
    try:
        settings = Settings.of(url, **options)
    except TypeError as error:
        raise CheckpointError(f"the options must be those of Checkpointer: {error}") from None
    return RankHandle.join(default_transport(), replace(settings, **more), state, init_from, group, hooks)


def skipping(options: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Give the options of `Checkpointer`, with these keys in the `skip_data` of its `rollback`, if it has one."""
    rollback = options.get("rollback")
    if not isinstance(rollback, Rollback):
        return dict(options)
    skip_data = list(dict.fromkeys([*rollback.skip_data, *keys]))
    return {**options, "rollback": replace(rollback, skip_data=skip_data)}


def require(owner: object, framework: str, *names: str) -> None:
    """Refuse a release of a framework that lacks something private which a plug-in relies on."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise CheckpointError(
            f"this release of ckpt-service does not work with {framework}, which has no {abbreviate(missing)}. "
            "Install the version that its extra names"
        )
