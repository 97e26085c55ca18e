"""Torchtitan's checkpoint manager, with its checkpoints in a run of ckpt-service.

It extends the stock manager, which still does what concerns other formats: the first load, and the last export.
"""

import sys
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from torchtitan.components import checkpointer as stock
from torchtitan.tools import filesystem

from ckpt_service.errors import CheckpointError, is_failure
from ckpt_service.format import MANIFEST, Saved
from ckpt_service.integrations.plugin import open_rank, require, skipping
from ckpt_service.integrations.schedules import put_at
from ckpt_service.options import Keep
from ckpt_service.rank.hooks import Hooks, OwnSave
from ckpt_service.results import Restored
from ckpt_service.state.merged import union_of
from ckpt_service.state.parts import Parts
from ckpt_service.state.per_rank import PerRank
from ckpt_service.storage.run import RUN_FOLDER, Candidate, list_checkpoints

__all__ = ["CheckpointManager"]


class _Hooks(Hooks):
    announces_optimizer_steps = True

    def __init__(self, schedulers: Any) -> None:
        self._schedulers = schedulers
        self._has_new_schedule = False

    def planning(self, saved: Saved, rank: int, undo: ExitStack, candidate: Candidate) -> AbstractContextManager[None]:
        self._has_new_schedule = candidate.source.hyperparameters == "live"
        return super().planning(saved, rank, undo, candidate)

    def on_restore(self, restored: Restored, own: OwnSave | None) -> None:
        if self._has_new_schedule:
            for scheduler in self._schedulers.schedulers:
                put_at(scheduler, restored.step)
        self._has_new_schedule = False


class CheckpointManager(stock.CheckpointManager):
    """Saves in the background, and resumes on any split. A recipe sets `checkpointer=CheckpointManager.Config()`."""

    @dataclass(kw_only=True, slots=True)
    class Config(stock.BaseCheckpointManager.Config):
        """Has the fields of the stock manager's, but for `async_mode`.

        Args:
            url: The run: a path or an fsspec URL. By default, `ckpt-service` in the checkpoint folder.
            options: Those of `Checkpointer`. By default `keep` follows `keep_latest_k`.
        """

        url: str | None = None
        options: dict[str, Any] = field(default_factory=dict)
        async_mode = "disabled"  # of the stock manager's own saves

    def __init__(self, config: Config, *, model_parts: list[Any], extra_states: dict[str, Any], **more: Any) -> None:
        overridden = "_save", "_save_last_step", "_should_save", "_maybe_wait_for_staging", "_states_to_load", "_close"
        require(stock.CheckpointManager, f"torchtitan {version('torchtitan')}", *overridden)
        if config.purge_exempt:
            raise CheckpointError(
                "purge_exempt has no effect here. Give options={'keep': Keep(last=..., every_steps=...)}"
            )
        if getattr(config.options.get("rollback"), "metric", None):
            raise CheckpointError(
                "torchtitan shows its checkpoint manager no loss, so no spike would be noticed. Give Rollback no metric"
            )
        super().__init__(config, model_parts=model_parts, extra_states=extra_states, **more)
        # A loader has its place under the name of its data-parallel rank, and checks their number itself.
        state: dict[str, Any] = {
            key: PerRank(item, lambda saved, *_: union_of(saved)) for key, item in extra_states.items()
        }
        state |= {stock.MODEL: Parts(*model_parts), stock.LR_SCHEDULER: self.states[stock.LR_SCHEDULER]}
        state |= {
            key: Parts(*self.states[key].optimizers) for key in (stock.OPTIMIZER, stock.EMA) if key in self.states
        }
        self.url = config.url or filesystem.join(self.folder, RUN_FOLDER)
        options = {"keep": Keep(last=config.keep_latest_k or None), "read_only": config.load_only, **config.options}
        self._storage_options = options.get("storage_options")
        hooks = _Hooks(self.states[stock.LR_SCHEDULER])
        self._rank = open_rank(self.url, state, skipping(options, extra_states.keys() & {stock.DATALOADER}), hooks)

    def load(self, step: int = -1) -> bool:
        """Go on from the run. If that is empty, load what the stock manager would, or a checkpoint of ours."""
        if list_checkpoints(self.url, storage_options=self._storage_options):
            chosen = None if step == -1 else step
            self._restore(None, chosen, model_only=False)
            return True
        path = self.initial_load_path
        has_stock_steps = self._find_load_step() != -1
        location = self._rank.settings.location
        if path and not has_stock_steps and {MANIFEST, "epochs"} & set(location.beside(path).open().names()):
            self._restore(path, None, self.initial_load_model_only)
            return True
        return self._rank.restore().source is not None or super().load(step)

    def _restore(self, source: str | None, step: int | None, model_only: bool) -> None:
        wanted = self._states_to_load(model_only)
        only = None
        if len(wanted) != len(self.states):
            only = list(wanted)
        self._rank.restore(source, step=step, only=only)
        if stock.EMA in self.states.keys() - wanted.keys():
            self.states[stock.EMA].load_state_dict({})  # which starts it anew, from the weights

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        """The trainer calls this after each step."""
        rank = self._rank
        is_seed = curr_step == 0
        if rank.step(curr_step) != curr_step:
            return False  # a rollback or an operator has restored another step
        if rank.should_stop and not last_step:
            rank.close()  # which delivers a signal
            raise SystemExit  # the trainer has no other way to stop
        if not self._should_save(curr_step, last_step):
            return False
        if not is_seed:
            rank.save(curr_step, is_periodic=True)
            if last_step:
                rank.settle()
            if last_step and rank.roll_back_if_diverged():
                return False
        if last_step and (self.last_save_model_only or is_seed):
            self._save_last_step(curr_step)
        return True

    def _maybe_wait_for_staging(self) -> None:
        if rank := getattr(self, "_rank", None):
            rank.before_optimizer_step()

    def _close(self) -> None:
        super()._close()
        if rank := getattr(self, "_rank", None):
            rank.close(failing=is_failure(sys.exception()))
