"""One call of `fit`, on one rank.

A boundary lies just before an epoch's first hooks, or within an epoch just before a batch is fetched: validation and
the schedulers have had their turn. Lightning has no hook there, so a few methods of the trainer's loops are wrapped.
"""

import copy
import os
from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum, auto
from typing import Any

import lightning

from ckpt_service.errors import is_failure
from ckpt_service.integrations.lightning import callbacks, slurm
from ckpt_service.integrations.lightning.gauge import Gauge
from ckpt_service.integrations.lightning.records import Dump, Records
from ckpt_service.integrations.lightning.resume import Resume, has_all_steps
from ckpt_service.integrations.loop_hooks import skipping_data
from ckpt_service.integrations.patching import replaced, wrapped
from ckpt_service.integrations.plugin import open_rank, require
from ckpt_service.options import SIGNALS, signal_numbers
from ckpt_service.state import random_states
from ckpt_service.state.deepspeed.kinds import is_engine
from ckpt_service.state.deepspeed.transient import is_accumulating

_FRAMEWORK = f"lightning {lightning.__version__}"


class _Stage(Enum):
    BETWEEN_EPOCHS = auto()
    IN_EPOCH = auto()
    REENTERING = auto()  # an epoch whose counts Lightning must not reset


class Fit:
    def __init__(self, trainer: Any, url: str | os.PathLike[str], options: dict[str, Any], is_going_on: bool) -> None:
        """If it `is_going_on` from an earlier `fit` of the same trainer, the live state is the newest."""
        _check(trainer)
        self._is_going_on = is_going_on
        self._trainer = trainer
        self._loop = trainer.fit_loop
        self._url = url
        self._options = options
        self.patches = ExitStack()
        self._records = Records(trainer, self.patches)
        self._epoch_patches = self.patches.enter_context(ExitStack())  # until the end of a resumed epoch
        self._stage = _Stage.BETWEEN_EPOCHS
        self._dumped: Dump | None = None  # at the last boundary
        self._is_over = False  # whether the last save has been made
        self._cut: Dump | None = None  # of where an epoch was cut short, for a longer job to go on from
        self._metric: Any = None
        self.patches.enter_context(wrapped(trainer, "_run_stage", self._run))

    def _run(self, run: Callable[[], Any]) -> Any:
        failure = None
        self._open()
        try:
            if self._is_going_on:
                self._rank.restore(only=["extras"])
            else:
                self._rank.restore()
            self._resume.take_up()
            self._note_position()
            with ExitStack() as stack:
                self._wrap_loops(stack)
                return run()
        except BaseException as error:
            failure = error
            raise
        finally:
            self.patches.close()
            self._rank.close(failing=is_failure(failure))

    def _open(self) -> None:
        trainer = self._trainer
        options = skipping_data(self._options)
        self._records.note_start()
        self._resume = Resume(trainer, self._records, self._dump)
        if numbers := signal_numbers(options.get("signals", SIGNALS)):
            options["signals"] = {*numbers, *filter(None, [slurm.requeue_signal(trainer)])}
            trainer._signal_connector.teardown()  # its handlers would end the loop with no save of ours
        self._rank = open_rank(self._url, self._resume.state, options, self._resume.hooks)
        self._gauge = Gauge(trainer, self._rank.watched_metric, self.patches)

    def _wrap_loops(self, stack: ExitStack) -> None:
        loop = self._loop
        epoch_loop = self._loop.epoch_loop
        stack.enter_context(wrapped(loop, "on_advance_start", self._start_epoch))
        stack.enter_context(wrapped(epoch_loop, "reset", self._reset_epoch))
        stack.enter_context(wrapped(epoch_loop, "advance", self._advance))
        stack.enter_context(wrapped(loop, "on_advance_end", self._end_epoch))
        stack.enter_context(wrapped(loop, "on_run_end", self._end))
        if self._resume.is_under_way:
            stack.enter_context(wrapped(self._trainer, "_run_sanity_check", lambda _: None))
            stack.enter_context(wrapped(loop, "on_run_start", self._start_again))
            stack.enter_context(wrapped(loop, "run", self._run_again))

    # Restoring

    def _start_again(self, start: Callable[[], None]) -> None:
        self._resume.start_again(self._rank, start)

    def _run_again(self, run: Callable[[], None]) -> None:
        """A job that had made its last save may not have got to the hooks at the end, so those run again."""
        if not self._loop.skip:
            return run()
        self._loop.reset()
        self._loop.on_run_start()
        self._loop.on_run_end()

    def _go_on(self, start_epoch: Callable[[], None]) -> None:
        is_mid_epoch = self._resume.go_on(self._rank, start_epoch)
        self._note_position()
        if is_mid_epoch:
            self._stage = _Stage.REENTERING
            self._loop._resuming_from_checkpoint = True  # or it would start the iterators again
            for config in self._trainer.lr_scheduler_configs:  # a rollback may have skipped the only validation so far
                self._epoch_patches.enter_context(replaced(config, strict=False))
        else:
            start_epoch()

    def _note_position(self) -> None:
        self._step = self._trainer.global_step
        self._saved_batch = self._loop.total_batch_idx
        self._owes_save = False  # that of an epoch's end
        self._new_metrics()
        self._gauge.clear()

    # Training

    def _start_epoch(self, start: Callable[[], None]) -> None:
        if not self._resume.is_under_way:
            self._at_boundary()
        if self._resume.is_under_way:
            self._go_on(start)
        else:
            start()

    def _reset_epoch(self, reset: Callable[[], None]) -> None:
        if self._stage is not _Stage.REENTERING:
            reset()
        self._stage = _Stage.IN_EPOCH

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        self._at_boundary()
        if self._resume.is_under_way:
            raise StopIteration
        advance(fetcher)

    def _end_epoch(self, end: Callable[[], None]) -> None:
        if self._resume.is_under_way:  # the epoch has been left for another
            self._stage = _Stage.BETWEEN_EPOCHS
            return
        if not self._is_over and self._is_cut_short():
            with random_states.preserved():
                cut = self._records.dump(is_mid_epoch=True, is_over=True)
            self._cut = Dump(own=copy.deepcopy(cut.own), data=copy.deepcopy(cut.data))
        self._stage = _Stage.BETWEEN_EPOCHS
        end()
        self._epoch_patches.close()
        if self._rank.settings.rollback and not self._is_over and self._ends_with_data_left():
            self._check_last_save()

    def _ends_with_data_left(self) -> bool:
        trainer = self._trainer
        is_ending = has_all_steps(trainer) or (trainer.should_stop and self._loop._can_stop_early)
        has_all_epochs = 0 <= trainer.max_epochs <= trainer.current_epoch and self._cut is None
        return is_ending and not has_all_epochs

    def _check_last_save(self) -> None:
        """Make it while the loop can still go on, and go back if it has diverged."""
        self._save_last()
        if self._rank.roll_back_if_diverged():
            self._is_over = False
            self._cut = None
            self._resume.take_up()

    def _is_cut_short(self) -> bool:
        epoch_loop = self._loop.epoch_loop
        has_batches = not (epoch_loop._num_ready_batches_reached() or self._loop._data_fetcher.done)
        return has_batches and epoch_loop.done and not epoch_loop._should_accumulate()

    def _end(self, end: Callable[[], None]) -> None:
        """Save before the hooks at the end of training, one of which puts averaged weights in the model."""
        self._save_last()
        end()

    def _at_boundary(self) -> None:
        trainer = self._trainer
        rank = self._rank
        self._gauge.look()
        saves_epoch = self._stage is _Stage.BETWEEN_EPOCHS and not self._options.get("schedule")
        saves_epoch &= self._loop.total_batch_idx != self._saved_batch
        saves_epoch |= self._owes_save
        self._owes_save = False
        if trainer.global_step == self._step and not saves_epoch:
            return
        # DeepSpeed's windows of accumulation run on across epochs, so after a short one they are not Lightning's.
        if is_engine(trainer.strategy.model) and is_accumulating(trainer.strategy.model):
            self._owes_save = saves_epoch
            return
        self._step = trainer.global_step
        self._dumped = None
        self._resume.list_optimizers()
        metrics = self._new_metrics()
        rank.judge(self._step, self._gauge.take())
        if saves_epoch:
            rank.step(self._step)  # a score would save this step twice
        else:
            rank.step(self._step, metrics)
        if self._resume.is_under_way:
            self._resume.take_up()
        elif rank.should_stop:
            self._stop()
        elif saves_epoch:
            self._saved_batch = self._loop.total_batch_idx
            rank.save(self._step, metrics, is_periodic=True)
        if self._stage is _Stage.BETWEEN_EPOCHS and callbacks.may_write_in("on_train_epoch_start", trainer):
            rank.fence()

    def _stop(self) -> None:
        trainer = self._trainer
        received = self._rank.signal
        self._is_over = True
        self._rank.settle()
        slurm.requeue_if_asked(trainer, received)
        if received:
            self._rank.close()
        trainer.should_stop = True
        self._loop.min_epochs = 0
        self._loop.epoch_loop.min_steps = None
        raise StopIteration

    def _save_last(self) -> None:
        if not (self._is_over or self._resume.is_under_way):
            self._is_over = True
            self._dumped = None
            self._resume.list_optimizers()
            self._rank.save(self._trainer.global_step, self._new_metrics())
        self._rank.fence()

    def _new_metrics(self) -> dict[str, Any] | None:
        """Give the metric that `keep` goes by, if it has been logged anew."""
        name = self._rank.settings.keep.metric
        before = self._metric
        self._metric = self._trainer._logger_connector._callback_metrics.get(name)
        if name is None or self._metric is None or self._metric is before:
            return None
        return {name: self._metric}

    def _dump(self) -> Dump:
        if self._dumped is None:
            self._dumped = self._records.dump(self._stage is _Stage.IN_EPOCH, self._is_over)
            if self._cut:
                self._dumped.own["cut"] = self._cut.own
                self._dumped.data["cut"] = self._cut.data
        return self._dumped


def _check(trainer: Any) -> None:
    loop = trainer.fit_loop
    require(trainer, _FRAMEWORK, "_checkpoint_connector", "_signal_connector", "_run_stage", "_run_sanity_check")
    require(trainer._checkpoint_connector, _FRAMEWORK, "_loaded_checkpoint", "_get_lightning_module_state_dict")
    require(trainer._logger_connector, _FRAMEWORK, "_callback_metrics", "_first_loop_iter", "_current_fx")
    require(loop, _FRAMEWORK, "on_advance_start", "on_advance_end", "on_run_end", "on_iteration_done")
    require(
        loop,
        _FRAMEWORK,
        "_data_fetcher",
        "_load_combined_loader_states",
        "_resuming_from_checkpoint",
        "_can_stop_early",
    )
    require(loop.epoch_loop, _FRAMEWORK, "advance", "reset", "batch_progress", "_results")
    callbacks.refuse_inexact(trainer)
