"""A source: what a restore or a reader is given, with the options for reading it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any

from ckpt_service.arrow_paths import as_url
from ckpt_service.errors import CheckpointError
from ckpt_service.options import Best, Step, are_strings, chosen_step, flag, state_keys, whole_number
from ckpt_service.url_secrets import without_secrets

MAX_AVERAGED = 256

Rename = Mapping[str, str] | Callable[[str], str]


@dataclass(frozen=True)
class Source:
    """Names a run or a checkpoint of any format, with the options for reading it.

    Args:
        path: Its path or fsspec URL.
        step: Take the run's checkpoint of this step instead of the latest, or with "best" its best one.
        average: Take the mean of the floating weights in this many good checkpoints, up to 256. They are those that
            lead to the chosen one, from which all else comes.
        resize: Give a tensor of another size the saved values where the two overlap. It keeps its own elsewhere, and
            its moments start at zero there.
        hyperparameters: With "live", optimizers keep their own settings, such as the learning rate, and schedulers are
            not restored. Otherwise the saved ones are taken, with a note if the rate differs, unless this is "saved".
        only: The state keys to restore.
        strict: If false, restore what matches, and list the rest in the notes.
        start_step: The step to go on from, in place of the saved one.
        keys: Where the checkpoint has each state key, as a dotted path, such as {"model": "state.net"}.
        rename: A dict that replaces the starts of tensor names, or a function that maps a whole name.
        param_names: The names of a saved optimizer's parameters, in the order in which it was given them. For several
            optimizers, give a dict from their state keys to such lists.
        trust_pickle: Let the code in a torch.save file run. Use it only for files that you trust.
        storage_options: Options for fsspec, such as an endpoint and credentials.
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    step: int | str | None = None
    average: int | None = None
    resize: bool = False
    hyperparameters: str | None = None
    only: Sequence[str] | None = None
    strict: bool = True
    start_step: int | None = None
    keys: Mapping[str, str] | None = None
    rename: Rename | None = None
    param_names: Sequence[str] | Mapping[str, Sequence[str]] | None = None
    trust_pickle: bool = False
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise CheckpointError(f"a source must be a path or a URL, not {type(self.path).__name__}")
        chosen_step(self.step)
        if self.average is not None:
            object.__setattr__(self, "average", whole_number("average", self.average, 1))
        if (self.average or 1) > MAX_AVERAGED:
            raise CheckpointError(f"an average takes up to {MAX_AVERAGED} checkpoints, not {self.average}")
        flag("resize", self.resize)
        if not isinstance(self.hyperparameters, str | None) or self.hyperparameters not in (None, "saved", "live"):
            raise CheckpointError(f"hyperparameters must be 'saved' or 'live', not {self.hyperparameters!r:.60}")
        object.__setattr__(self, "only", state_keys(self.only))
        if self.start_step is not None:
            whole_number("start_step", self.start_step, 0)
        self._copy_mapping("keys")
        if not callable(self.rename):
            self._copy_mapping("rename")
        names = self.param_names
        if isinstance(names, Mapping):
            object.__setattr__(self, "param_names", {key: _names(item) for key, item in names.items()})
        elif names is not None:
            object.__setattr__(self, "param_names", _names(names))
        flag("trust_pickle", self.trust_pickle)

    def _copy_mapping(self, field: str) -> None:
        value = getattr(self, field)
        if value is None:
            return
        if not (isinstance(value, Mapping) and are_strings([*value, *value.values()])):
            raise CheckpointError(f"{field} must map strings to strings, not {value!r:.80}")
        object.__setattr__(self, field, dict(value))

    def __repr__(self) -> str:
        given = {"path": without_secrets(os.fspath(self.path))}
        given |= {item.name: getattr(self, item.name) for item in fields(self)[1:] if item.repr}
        return f"Source({', '.join(f'{name}={value!r}' for name, value in given.items())})"

    def overridden_by(self, outer: "Source") -> "Source":
        """Return a copy in which the options that `outer` sets replace those of this one."""
        plain = Source(outer.path)
        given = {name: value for name, value in vars(outer).items() if value != getattr(plain, name)}
        return replace(self, **given)


def step_of(source: Source, step: Step) -> Step:
    """Give the step that a source names, or else the one that was given beside it."""
    own = chosen_step(source.step)
    if step is None:
        return own
    if own not in (None, step) and not (isinstance(own, Best) and isinstance(step, Best)):
        raise CheckpointError(f"the source has step={source.step!r} already: give the step once")
    return step


def makes_new_state(source: Source) -> bool:
    """Whether its options may give a state that no checkpoint holds."""
    is_changed = (source.average or 1) > 1 or source.resize or source.hyperparameters == "live"
    return is_changed or source.start_step is not None


def _names(names: Any) -> tuple[str, ...]:
    """Flatten the names of parameters, which may come as a list for each group."""
    if isinstance(names, list | tuple):
        groups = [[item] if isinstance(item, str) else item for item in names]
        if all(isinstance(group, list | tuple) and are_strings(group) for group in groups):
            return tuple(name for group in groups for name in group)
    raise CheckpointError(f"param_names must list the names of parameters, not {names!r:.80}")


SourceLike = str | os.PathLike[str] | Source


def as_source(source: SourceLike) -> Source:
    """Make a Source of a path, a URL or a Ray Train checkpoint."""
    given: Any = source
    if hasattr(given, "filesystem") and hasattr(given, "path"):
        url, options = as_url(given.filesystem, given.path)
        return Source(url, storage_options=options)
    if isinstance(source, Source):
        return source
    return Source(source)
