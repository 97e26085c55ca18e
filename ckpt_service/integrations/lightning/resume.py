"""The state that a Lightning job saves, and how it goes on from a restore of that.

A resume calls the hooks for the start of training again, and within an epoch those for its start, since they may set
what no checkpoint has. If they change what it has, that is restored once more.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

from ckpt_service.integrations.lightning import callbacks
from ckpt_service.integrations.lightning.records import Dump, Entries, Records
from ckpt_service.integrations.loop_hooks import LoopHooks
from ckpt_service.integrations.plugin import Accessors, loop_state
from ckpt_service.integrations.structure import Structure
from ckpt_service.rank.handle import RankHandle
from ckpt_service.state import random_states

log = logging.getLogger("ckpt_service")


class Resume:
    """Serves one call of `fit`. `dump` gives the records of the last boundary."""

    def __init__(self, trainer: Any, records: Records, dump: Callable[[], Dump]) -> None:
        self._trainer = trainer
        self._records = records
        self._restored: Dump | None = None
        self._random_states: dict[str, Any] = {}  # to go on with
        self.state: dict[str, Any] = {
            "model": trainer.strategy.model,
            "lightning": loop_state(lambda: dump().own, self._on_own),
            "extras": Accessors(lambda: dump().shared, self._on_shared),
        }
        self._structure = Structure(trainer.lightning_module, list(trainer.optimizers))
        self.list_optimizers()
        self.hooks = LoopHooks(self.state, {}, self._structure, lambda: dump().data)

    @property
    def is_under_way(self) -> bool:
        """Whether there has been a restore that the loops have yet to go on from."""
        return self._restored is not None

    def list_optimizers(self) -> None:
        """A hook may have replaced them. A resume makes the first ones again, and gives them the state of these."""
        optimizers = list(self._trainer.optimizers)
        listed = self._structure.optimizers
        if list(map(type, optimizers)) != list(map(type, listed)) and self._trainer.is_global_zero:
            log.warning("the optimizers are now of other classes. To resume, configure_optimizers must make those")
        self._structure.optimizers = optimizers
        if len(optimizers) == 1:
            self.state["optimizer"] = optimizers[0]
        else:
            self.state["optimizer"] = optimizers

    def take_up(self) -> None:
        """Call this right after a restore. It puts the loops where they were, and makes the loaders."""
        trainer = self._trainer
        restored = self._restored
        if not (restored and restored.own):
            self._restored = None  # it was only some of the keys, if any
            return
        restored.data = self.hooks.data or {}
        self._random_states = random_states.capture()
        self._records.take_up(restored)
        own_cut = restored.own.get("cut")
        data_cut = restored.data.get("cut")
        is_going_on_from_cut = (own_cut or data_cut) and not (trainer.should_stop or has_all_steps(trainer))
        if is_going_on_from_cut:
            restored.own = own_cut or restored.own
            restored.data = data_cut or restored.data
            self._records.take_up(restored)
        # After a skip, a shuffle would draw the skipped epoch's order again from the checkpoint's random states.
        if (is_going_on_from_cut or restored.has_skipped) and restored.data["ranks"] == trainer.world_size:
            self._random_states = restored.data["random_states"]

    def start_again(self, rank: RankHandle, start: Callable[[], None]) -> None:
        """Call the hooks for the start of training. They may set a new learning rate on purpose."""
        self._call_again(rank, "on_train_start", start, with_settings=False)

    def go_on(self, rank: RankHandle, start_epoch: Callable[[], None]) -> bool:
        """End the resume, in place of an epoch's start. Returns whether that epoch is under way, and so has started."""
        restored = self._restored
        assert restored
        is_mid_epoch = restored.data["is_mid_epoch"]
        if restored.missed_epochs:
            random_states.put_back(self._random_states)
            self._records.start_missed_epochs(restored, start_epoch)
        elif is_mid_epoch:
            self._call_again(rank, "on_train_epoch_start", start_epoch, with_settings=True)
            self._records.take_up_again(restored)
        random_states.put_back(self._random_states)
        self._records.go_on(restored)
        self._restored = None
        return is_mid_epoch

    def _call_again(self, rank: RankHandle, hook: str, call: Callable[[], None], with_settings: bool) -> None:
        """Undo what the user's hooks change in the call, since the checkpoint has it already."""
        trainer = self._trainer
        restored = self._restored
        assert restored
        if not callbacks.may_write_in(hook, trainer):
            call()
            return

        def call_hooks() -> None:
            call()
            self.list_optimizers()

        self._restored = None
        on_any_rank = functools.partial(trainer.strategy.reduce_boolean_decision, all=False)
        if self.hooks.undo_changes(rank, trainer.global_step, call_hooks, with_settings, on_any_rank):
            restored.shared = self._arriving().shared
        self._restored = restored

    def _on_own(self, own: Entries) -> None:
        if self.hooks.has_new_schedule:
            own["entries"]["lr_schedulers"] = []
        self._arriving().own = own

    def _on_shared(self, shared: Entries) -> None:
        self._arriving().shared = shared

    def _arriving(self) -> Dump:
        self._restored = self._restored or Dump()
        return self._restored


def has_all_steps(trainer: Any) -> bool:
    return 0 <= trainer.max_steps <= trainer.global_step
