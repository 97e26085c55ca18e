"""The hooks of a plug-in whose framework owns the loop, as Trainer and Lightning do."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from ckpt_service.errors import CheckpointError, abbreviate
from ckpt_service.format import Saved
from ckpt_service.integrations.plugin import PluginHooks, loop_state, skipping
from ckpt_service.integrations.structure import Structure
from ckpt_service.options import Rollback
from ckpt_service.rank.handle import RankHandle
from ckpt_service.state.entries import State
from ckpt_service.storage.run import Candidate

DATA = "data"


def skipping_data(options: Mapping[str, Any]) -> dict[str, Any]:
    """Give the options of `Checkpointer`, with a `rollback` that leaves the place in the data where it is."""
    if isinstance(rollback := options.get("rollback"), Rollback):
        _require_only_data(rollback.skip_data)
    return skipping(options, [DATA])


class LoopHooks(PluginHooks):
    """Adds the key "data" to the state, for the place in the training data that `locate` gives.

    After a restore, `data` is the place to go on from. If the key was skipped, that is a copy of the present one. So
    a job that has gone back goes on in the very way of one that has crashed just then and has been started again.
    """

    _structure: Structure

    def __init__(
        self, state: State, optional: Mapping[str, str], structure: Structure, locate: Callable[[], dict[str, Any]]
    ) -> None:
        self._locate = locate
        self.data: dict[str, Any] | None = None  # release 0.2.0 had the place among its other records
        self.has_new_schedule = False  # the last restore has left the schedulers as they were
        self.may_have_resized = False
        state[DATA] = loop_state(locate, self._on_data)
        super().__init__(state, {**optional, DATA: ""}, structure)

    @contextmanager
    def planning(self, saved: Saved, rank: int, undo: ExitStack, candidate: Candidate) -> Iterator[None]:
        self.data = None
        self.may_have_resized = candidate.source.resize
        self.has_new_schedule = candidate.source.hyperparameters == "live"
        skip = candidate.skip
        if skip:
            _require_only_data(skip.keys)
        if skip and skip.place is None:
            self.data = copy.deepcopy(self._locate())
        with super().planning(saved, rank, undo, candidate):
            yield

    def undo_changes(
        self,
        rank: RankHandle,
        step: int,
        call: Callable[[], None],
        with_settings: bool,
        on_any_rank: Callable[[bool], bool],
    ) -> bool:
        """Call the hooks for the start of training or of an epoch, which have had their turn before `step` was saved.

        If they change the model or the optimizers, this restores that step once more, and returns True.
        """
        before = self._fingerprint(rank, with_settings)
        call()
        if not on_any_rank(self._fingerprint(rank, with_settings) != before):
            return False
        restored = rank.restore()
        if restored.step != step:
            raise CheckpointError(
                f"step {step} was restored, but could not be read once more. Start the job again, and it goes on from "
                f"step {restored.step}"
            )
        return True

    def _fingerprint(self, rank: RankHandle, with_settings: bool) -> list[Any]:
        fingerprint = [rank.digests(), self._structure.state_dict()]
        if with_settings:
            fingerprint.append(self._structure.settings())
        return fingerprint

    def _on_data(self, data: dict[str, Any]) -> None:
        self.data = data


def _require_only_data(keys: Iterable[str]) -> None:
    if others := [key for key in keys if key != DATA]:
        raise CheckpointError(
            f"skip_data lists {abbreviate(others)}, but this plug-in has the whole place in the data under {DATA!r}. "
            "Skip that key, and no other"
        )
