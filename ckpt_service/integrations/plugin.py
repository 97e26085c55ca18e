"""What the plug-ins share."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ckpt_service.errors import CheckpointError, abbreviate
from ckpt_service.protocol import Settings
from ckpt_service.rank.checkpointer import default_transport
from ckpt_service.rank.rank import Rank
from ckpt_service.state.entries import State
from ckpt_service.state.per_rank import PerRank


class Accessors(NamedTuple):
    """Two functions as an object with a state dict."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], None]


def loop_state(get: Callable[[], Any], put: Callable[[Any], None]) -> PerRank:
    """Stand for a framework's own records. Each rank has its own, and on another number of ranks all get rank 0's."""
    return PerRank(Accessors(get, put), on_resize=lambda saved, _rank, _world_size: saved[0])


def open_rank(url: str | os.PathLike[str], state: State, options: Mapping[str, Any], **more: Any) -> Rank:
    """Join a job on all ranks. `options` are those of `Checkpointer`, and `more` are fields of `Settings`."""
    options = dict(options)
    init_from, group = options.pop("init_from", None), options.pop("process_group", None)
    try:
        settings = Settings.of(url, **options)
    except TypeError as error:
        raise CheckpointError(f"the options must be those of Checkpointer: {error}") from None
    return Rank.join(default_transport(), replace(settings, **more), state, init_from, group)


def require(owner: object, framework: str, *names: str) -> None:
    """Refuse a release of a framework that lacks something private which a plug-in relies on."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise CheckpointError(
            f"this release of ckpt-service does not work with {framework}, which has no {abbreviate(missing)}. "
            "Install the version that its extra names"
        )
