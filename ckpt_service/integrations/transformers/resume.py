"""What a Trainer keeps besides its tensors, and how it goes on from a restore of that.

The place in the data is apart from the records, since a rollback takes only those back. They have a mark of where the
data was, which tells whether it has skipped ahead since.
"""

import json
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_callback import TrainerControl

from ckpt_service.integrations.patching import replaced
from ckpt_service.integrations.places.prepared import UNREAD
from ckpt_service.integrations.plugin import loop_state
from ckpt_service.integrations.transformers import best, callbacks, sources, trl
from ckpt_service.integrations.transformers.epochs import Epochs, Sizes, Stage, epochs_begun
from ckpt_service.integrations.transformers.evaluation import EvaluationLoaders
from ckpt_service.integrations.transformers.schedule import stretch_schedule
from ckpt_service.integrations.transformers.state import TrainerHooks
from ckpt_service.rank.handle import RankHandle
from ckpt_service.state import random_states

# Has stock Trainer make its state, given the totals of epochs and steps and a folder of its own to resume from.
# Returns the epochs and the batches that it takes to be done.
InitState = Callable[[int, int, str | None], tuple[int, int]]


class Resume:
    """Serves one call of `train`. `totals` are the epochs and steps of a run that has had these sizes throughout."""

    _init_state: InitState

    def __init__(self, trainer: Any, epochs: Epochs, totals: tuple[int, int], patches: ExitStack) -> None:
        self._trainer = trainer
        self._epochs = epochs
        self._first_totals = totals
        self.totals = totals
        self.evaluation_loaders = EvaluationLoaders(patches)
        self.hooks = TrainerHooks(trainer, loop_state(self._records, self._on_records), self._locate)
        self.saved: dict[str, Any] | None = None  # the records of a restore, until the first step after it
        self.best: best.Best | None = None
        self.has_stopped = False  # whether the restored run had come to its end
        self.learning_rate: float | None = None  # of the last step
        self._has_begun = False
        self._data: dict[str, Any] = {}  # that goes with `saved`
        self._has_skipped = False

    def replan(self) -> None:
        """Go to the restored place in the data, and count the `totals` anew. The schedule follows them."""
        trainer = self._trainer
        saved = self.saved
        assert saved
        data = self.hooks.data or dict(saved)
        self._data = data
        self._has_skipped = any(data.get(name) != saved.get(name) for name in self._epochs.mark)
        saved["random_states"] = random_states.capture()
        if self._has_skipped and Sizes(*data["sizes"]).ranks == self._epochs.sizes.ranks:
            saved["random_states"] = data["random_states"]  # or a shuffle would draw a skipped epoch's order again
        if trainer.args.ignore_data_skip and not self._has_skipped and data.get("stage") != Stage.DRAINED:
            data |= {"samples": 0, "stage": Stage.NEW, "place": UNREAD, "sizes": self._epochs.sizes}
        self._epochs.load_state_dict(data, saved["step"])
        self.evaluation_loaders.load_state_dict(saved.get("evaluation", {}))
        self.totals = self._epochs.plan(*self._first_totals, is_by_steps=trainer.args.max_steps > 0)
        _, max_steps = self.totals
        if self.hooks.has_new_schedule:
            stretch_schedule(trainer, max_steps, is_changed=True, step=saved["step"])
        else:
            stretch_schedule(trainer, max_steps, is_changed=max_steps != json.loads(saved["state"])["max_steps"])

    def start(self, init_state: InitState, stock_folder: str | None) -> None:
        """Give Trainer its state: a restored one, that of a folder of its own, or a new one."""
        self._init_state = init_state
        if self.saved:
            self._take_up(self.saved)
            return
        epoch, batches = init_state(*self.totals, stock_folder)
        if stock_folder:
            self._take_over(stock_folder, epoch, batches)

    def rewind(self) -> None:
        """Go on from a restore that has come in the middle of training."""
        trainer = self._trainer
        assert self.saved
        self.replan()
        self._take_up(self.saved)
        self.put_back()
        # The summary at the end is of the steps from here on, as in a job that has resumed.
        trainer._initial_global_step = trainer.state.global_step
        trainer._initial_num_input_tokens_seen = trainer.state.num_input_tokens_seen

    def call_again(self, rank: RankHandle, hook: str, call: Callable[[], None], with_settings: bool) -> None:
        """Call the callbacks. After a restore, undo what the user's change, since the checkpoint has it already."""
        saved = self.saved
        if not (saved and "state" in saved and callbacks.has_own(self._callbacks, hook)):
            call()
        elif self.hooks.undo_changes(rank, saved["step"], call, with_settings, self._on_any_rank):
            self.replan()
        else:
            self._epochs.load_state_dict(self._data, saved["step"])

    def begin_missed_epochs(self, call: Callable[[], None]) -> bool:
        """Tell the callbacks of each epoch that the data has begun since the checkpoint. Returns whether there is any.

        What they change stays, such as a layer that they thaw, but for the data, which has had those changes.
        """
        saved = self.saved
        if not (saved and self._has_skipped):
            return False
        state = self._trainer.state
        missed = range(epochs_begun(saved), epochs_begun(self._data))
        for epoch in missed:
            with replaced(state, epoch=epoch):
                call()
        if missed:
            self._epochs.load_state_dict(self._data, saved["step"])
            state.stateful_callbacks = callbacks.states_of(self._callbacks)
            self.put_back()
        return bool(missed)

    def put_back(self) -> None:
        """Undo what the callbacks have done on being told again that training or an epoch begins."""
        trainer = self._trainer
        if saved := self.saved:
            trainer._total_loss_scalar = -saved["loss"]  # the next line of the log adds that
            trainer._tr_loss.fill_(saved["loss"])
            trainer._globalstep_last_logged = saved["logged_step"]
            trainer.current_flos = saved["flos"]
            callbacks.put_back(self._callbacks, trainer.state.stateful_callbacks)
            random_states.put_back(saved["random_states"])

    def go_on(self) -> None:
        """Call this when an epoch's first callbacks have had their turn. It ends a resume, if one is under way."""
        if self._epochs.stage is not Stage.NEW:
            self.put_back()
        if self.saved:
            self.learning_rate = self.saved.get("learning_rate")
        self.saved = None
        self._has_begun = True

    @property
    def _callbacks(self) -> list[Any]:
        return self._trainer.callback_handler.callbacks

    def _on_any_rank(self, is_so: bool) -> bool:
        count = torch.tensor([int(is_so)], device=self._trainer.args.device)
        return bool(self._trainer.accelerator.reduce(count).item())

    def _take_over(self, folder: str, epoch: int, batches: int) -> None:
        state = self._trainer.state
        sizes = self._epochs.sizes
        place = {"epoch": epoch, "samples": batches * sizes.batch_samples}
        self._epochs.load_state_dict(place, epoch * sizes.epoch_steps + sizes.steps_for(batches))
        self._trainer._load_rng_state(folder)
        self.saved = {"loss": 0, "logged_step": state.global_step, "flos": 0, "random_states": random_states.capture()}
        self.has_stopped = state.global_step >= state.max_steps
        self.best = best.in_records({}, state.best_model_checkpoint)

    def _take_up(self, saved: dict[str, Any]) -> None:
        """Have stock Trainer load its state from the records."""
        trainer = self._trainer
        fields = json.loads(saved["state"])
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, sources.STATE_FILE).write_text(json.dumps(fields | {"best_model_checkpoint": None}), "utf-8")
            self._init_state(*self.totals, folder)
        state = trainer.state
        trainer.control = TrainerControl()
        state.train_batch_size = trainer._train_batch_size
        callbacks.put_back(self._callbacks, state.stateful_callbacks)
        is_stopped_early = saved.get("is_stopping") and callbacks.is_out_of_patience(self._callbacks)
        self.has_stopped = bool(is_stopped_early) or state.global_step >= state.max_steps
        self.best = best.in_records(saved, fields["best_model_checkpoint"])
        if self.hooks.may_have_resized:  # so that the parent's best would not fit
            self.best = None
            state.best_metric = None
            state.best_global_step = None
        if self.best and self.hooks.other_source:
            self.best = best.beside(self.best, self.hooks.other_source, trainer._storage_options, trainer.args)
        if self._data.get("sizes") == list(self._epochs.sizes):
            trl.put_back(trainer, self._data["completions"], self._has_skipped)
        if self._has_skipped:
            state.epoch = self._data["progress"]

    def _locate(self) -> dict[str, Any]:
        if not self._has_begun:
            return {}
        return self._epochs.state_dict(self._trainer.state.global_step) | {
            "progress": self._trainer.state.epoch,
            "completions": trl.completions_of(self._trainer),
            "random_states": random_states.capture(),
        }

    def _records(self) -> dict[str, Any]:
        trainer = self._trainer
        if not self._has_begun:
            return {}
        stateful = callbacks.states_of([*self._callbacks, trainer.control])
        return self._epochs.mark | {
            "state": json.dumps(vars(trainer.state) | {"stateful_callbacks": stateful}),
            "step": trainer.state.global_step,
            "is_stopping": trainer.control.should_training_stop,
            "best": self.best and list(self.best),
            "evaluation": self.evaluation_loaders.state_dict(),
            "loss": trainer._tr_loss.item(),  # since the last line of the log
            "logged_step": trainer._globalstep_last_logged,
            "learning_rate": self.learning_rate,
            "flos": trainer.current_flos,
        }

    def _on_records(self, records: dict[str, Any]) -> None:
        self.saved = records
