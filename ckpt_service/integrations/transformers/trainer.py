"""The subclass of Trainer.

It overrides private methods of `transformers.Trainer`, and calls each of them. Stock Trainer plans its epochs before it
has an optimizer. The plan must come from the very checkpoint that is restored, so here the optimizer is made first.
Stock Trainer is never told of a resume: what is left of an epoch is given to it as a shorter one.
"""

import logging
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import transformers
from transformers.trainer_utils import has_length

from ckpt_service.errors import is_failure
from ckpt_service.integrations.loop_hooks import skipping_data
from ckpt_service.integrations.patching import replaced, wrapped
from ckpt_service.integrations.plugin import open_rank, require
from ckpt_service.integrations.transformers import best, callbacks, sources
from ckpt_service.integrations.transformers.epochs import Epochs, Sizes, Stage
from ckpt_service.integrations.transformers.gauge import Gauge
from ckpt_service.integrations.transformers.resume import Resume
from ckpt_service.integrations.transformers.state import model_of
from ckpt_service.options import Schedule
from ckpt_service.rank.checkpointer import Checkpointer
from ckpt_service.rank.handle import RankHandle
from ckpt_service.storage.run import RUN_FOLDER, Run

log = logging.getLogger("ckpt_service")

_OVERRIDDEN = (
    *("set_initial_training_values", "_init_training_state", "_prepare_for_training", "_run_epoch", "_load_rng_state"),
    *("_evaluate", "_maybe_log_save_evaluate", "_save_checkpoint", "_finalize_training", "_load_best_model"),
)

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class _Rewound(Exception):
    """Leaves an epoch, since a rollback or an operator has restored another step."""


class TrainerMixin(_Base):
    """Makes a subclass of `transformers.Trainer` save in the background. List it first: `class T(TrainerMixin, Base)`.

    Args:
        checkpoint_url: The run: a path or an fsspec URL. By default, the folder `ckpt-service` in `output_dir`.
        checkpoint_options: Options of `Checkpointer`. By default `keep` follows `save_total_limit`, and a PEFT model
            is `incremental`.
    """

    control: Any
    _train_batch_size: int
    _start: sources.Start

    def __init__(
        self,
        *args: Any,
        checkpoint_url: str | os.PathLike[str] | None = None,
        checkpoint_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        require(transformers.Trainer, f"transformers {transformers.__version__}", *_OVERRIDDEN)
        self.checkpoint_url = checkpoint_url
        self.checkpoint_options = dict(checkpoint_options or {})
        self._rank: RankHandle | None = None
        self._patches = ExitStack()
        super().__init__(*args, **kwargs)
        # It saves on SIGTERM too, but in the middle of a step, and at another on each rank.
        for callback in [one for one in self.callback_handler.callbacks if hasattr(one, "jit_manager")]:
            callback.on_train_end(self.args, self.state, self.control)  # which gives the signal back
            self.remove_callback(callback)

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train. With `resume_from_checkpoint=True` it goes on from the run's latest checkpoint.

        If the run is empty, it goes on from stock Trainer's last folder in `output_dir`, or else starts anew. A path
        may name such a folder, or a checkpoint of ours.
        """
        self._url = self._url_for(trial)
        self._start = sources.choose(resume_from_checkpoint, self._url, self._storage_options, self.args.output_dir)
        if resume_from_checkpoint and self.args.save_only_model and self.is_world_process_zero():
            log.warning("with save_only_model=True, this job will not be able to resume from its own checkpoints")
        if resume_from_checkpoint and self.args.auto_find_batch_size:
            found = sources.found_batch_size(self._start.path or self._url, self._storage_options)
            self._train_batch_size = found or self._train_batch_size
        try:
            return super().train(self._start.stock_folder, trial, *args, **kwargs)
        finally:
            self._patches.close()
            self._close(failing=is_failure(sys.exception()))

    # Starting

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        epochs, *values, max_steps = super().set_initial_training_values(args, dataloader)
        self._patches.close()
        self._close(failing=True)  # auto_find_batch_size starts again
        self._epochs = Epochs(dataloader, self._sizes(dataloader, epoch_batches=values[-1]))
        self._prepared = super()._prepare_for_training(max_steps, dataloader, self._start.stock_folder)
        self._resume = Resume(self, self._epochs, (epochs, max_steps), self._patches)
        hooks = self._resume.hooks
        self._rank = open_rank(self._url, hooks.state, skipping_data(self._options()), hooks)
        self._gauge = Gauge(self, self._rank.watched_metric, self._patches)
        self._settings = self._rank.settings
        self._rank.restore(self._start.path)
        self._start = self._start._replace(path=None)  # a second try goes on from the latest
        self._is_told_to_stop = False
        if self._resume.saved:
            self._resume.replan()
        epochs, max_steps = self._resume.totals
        for name in ("on_train_begin", "on_step_end", "on_epoch_begin", "on_epoch_end"):
            self._patches.enter_context(wrapped(self.callback_handler, name, getattr(self, f"_{name}")))
        return epochs, *values, max_steps

    def _sizes(self, loader: Any, epoch_batches: int) -> Sizes:
        step_batches = self.args.gradient_accumulation_steps
        batch_samples = self.get_total_train_batch_size(self.args) // step_batches
        if self.accelerator.split_batches:
            batch_samples = self._train_batch_size
        return Sizes(self.args.world_size, batch_samples, step_batches, epoch_batches, has_length(loader))

    def _init_training_state(self, _steps: int, epoch_steps: int, epochs: int, _: Any, trial: Any) -> tuple[int, int]:
        stock = super()._init_training_state

        def init_state(epochs: int, max_steps: int, folder: str | None) -> tuple[int, int]:
            return stock(max_steps, epoch_steps, epochs, folder, trial)

        self._resume.start(init_state, self._start.stock_folder)
        if self._is_finished():
            return epochs, 0
        return self._epochs.number, 0

    def _prepare_for_training(self, *_: Any) -> Any:
        return self._prepared

    def _on_train_begin(self, call: Callable[..., Any], *args: Any) -> Any:
        assert self._rank
        # It may set a new learning rate on purpose.
        self._resume.call_again(self._rank, "on_train_begin", self._telling(call, args), with_settings=False)
        self._resume.put_back()
        return self.control

    def _telling(self, call: Callable[..., Any], args: tuple[Any, ...]) -> Callable[[], None]:
        def tell() -> None:
            self.control = call(*args)

        return tell

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if self._rank and self._resume.saved:
            return {}  # eval_on_start is for the start of the run
        return super()._evaluate(*args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        loader = super().get_eval_dataloader(eval_dataset)
        if self._rank and self.args.dataloader_persistent_workers:
            name = eval_dataset if isinstance(eval_dataset, str) else "eval"
            self._resume.evaluation_loaders.watch(name, loader)
        return loader

    # Training

    def _is_finished(self) -> bool:
        if self._epochs.number >= self.state.num_train_epochs:
            return True
        return self._resume.has_stopped and self._epochs.stage in (Stage.NEW, Stage.INTERRUPTED)

    def _run_epoch(self, **arguments: Any) -> None:
        """Run all the epochs that are left. A restore on the way may change which those are."""
        while True:
            try:
                with self._epochs.without_offset():
                    self._run_rest_of_epoch(arguments)
                if self.control.should_training_stop or self._is_finished():
                    self._check_last_save()
                    break
            except _Rewound:
                self._rewind()
                if self._is_finished():
                    break
            self.control = self.callback_handler.on_epoch_begin(self.args, self.state, self.control)
        self.control.should_training_stop = True

    def _check_last_save(self) -> None:
        """Go back if it has diverged, unless the data is used up. Then no step would follow, so the close raises."""
        state = self.state
        is_by_steps = self.args.max_steps > 0
        has_data = is_by_steps or (state.global_step < state.max_steps and self._epochs.number < state.num_train_epochs)
        if self._rank and has_data and self._rank.roll_back_if_diverged():
            raise _Rewound

    def _rewind(self) -> None:
        self._resume.rewind()
        self._gauge.clear()
        self._taken_at_step = self._epochs.reading.taken
        if self._resume.has_stopped and self.args.save_strategy == "steps":
            self._save_checkpoint()  # no last step is left to do so, and the state may be that of a snapshot

    def _run_rest_of_epoch(self, arguments: dict[str, Any]) -> None:
        epochs = self._epochs
        self._resume.go_on()
        self._last_step = self.state.global_step
        self._taken_at_start = epochs.reading.taken
        self._taken_at_step = self._taken_at_start
        batches = epochs.batches_left
        if epochs.stage is not Stage.NEW and (self._resume.has_stopped or not batches):
            self._end_epoch(arguments)
            return
        epochs.stage = Stage.OPEN
        rest = {
            "epoch": epochs.number,
            "train_dataloader": epochs,
            "steps_in_epoch": batches,
            "num_update_steps_per_epoch": epochs.sizes.steps_for(batches),
            "resume_from_checkpoint": None,
        }
        super()._run_epoch(**arguments | rest)

    def _end_epoch(self, arguments: dict[str, Any]) -> None:
        """End an epoch that has no batch left, which stock Trainer would take for an empty dataset."""
        self.control.should_training_stop = self._resume.has_stopped
        self.control = self.callback_handler.on_epoch_end(self.args, self.state, self.control)
        passed = {name: arguments[name] for name in ("model", "trial", "ignore_keys_for_eval", "start_time")}
        self._maybe_log_save_evaluate(
            self._tr_loss, None, epoch=self._epochs.number, learning_rate=self._resume.learning_rate, **passed
        )

    def _on_step_end(self, call: Callable[..., Any], *args: Any) -> Any:
        self.state.epoch = self._epochs.progress
        self._taken_at_step = self._epochs.reading.taken
        return call(*args)

    def _on_epoch_begin(self, call: Callable[..., Any], *args: Any) -> Any:
        assert self._rank
        if callbacks.has_own(self.callback_handler.callbacks, "on_epoch_begin"):
            self._rank.fence()  # it may change the weights
        tell = self._telling(call, args)
        has_told = self._resume.begin_missed_epochs(tell)
        if self._epochs.stage is Stage.NEW:
            tell()
        elif not has_told:
            with replaced(self.state, epoch=self._epochs.number):
                self._resume.call_again(self._rank, "on_epoch_begin", tell, with_settings=True)
        return self.control

    def _on_epoch_end(self, call: Callable[..., Any], *args: Any) -> Any:
        if self._epochs.reading.is_drained and self._epochs.reading.taken == self._taken_at_start > 0:
            # A loader with no length had just nothing left.
            self.control.should_training_stop = self._resume.has_stopped
        if self._rank and callbacks.has_own(self.callback_handler.callbacks, "on_epoch_end"):
            self._rank.fence()
        return call(*args)

    def _maybe_log_save_evaluate(self, tr_loss: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> None:
        """Trainer calls this after each step, and again after each epoch."""
        epochs = self._epochs
        step = self.state.global_step
        is_after_epoch = step == self._last_step
        if self._is_told_to_stop:
            return  # an unbroken run would neither evaluate nor save here
        self._last_step = step
        self._resume.learning_rate = kwargs.get("learning_rate")
        if not epochs.batches_left or self.control.should_epoch_stop:
            epochs.stage = Stage.DRAINED
        if is_after_epoch and self.control.should_training_stop and epochs.stage is Stage.OPEN:
            epochs.stage = Stage.INTERRUPTED
        elif is_after_epoch:
            epochs.advance()
        self._taken_at_step = epochs.reading.taken
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *args, **kwargs)
        rank = self._rank
        if is_after_epoch or rank is None:
            return
        rank.judge(step, self._gauge.take(grad_norm))
        rank.step(step)
        if self._resume.saved:
            raise _Rewound
        if rank.should_stop:
            self._is_told_to_stop = True
            self.control.should_training_stop = True
            if rank.signal:
                self._close()

    def _save_checkpoint(self, *_: Any, **__: Any) -> None:
        if not self._rank:
            return
        if self._epochs.reading.taken != self._taken_at_step:
            self.control.should_save = True  # a callback has asked in the middle of a step
            return
        self.store_flos()
        if self.state.best_global_step == self.state.global_step:
            self._resume.best = best.Best(self.state.global_step, float(self.state.best_metric))
        self._rank.save(self.state.global_step, best.metrics_for(self.args, self.state), is_periodic=True)
        if callable(getattr(getattr(self.optimizer, "optimizer", None), "train", None)):
            self._rank.fence()  # a schedule-free optimizer swaps the weights before the next forward pass

    # Ending

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._resume.saved = None
        self._close()
        self.state.best_model_checkpoint = None
        if self._resume.best:
            run = Run(self._settings.location.open())
            path = best.path_of(self._resume.best, run, self._settings.check_finite, self.args, self.state)
            self.state.best_model_checkpoint = path
        with replaced(self.args, save_total_limit=None):  # it would look for the best among its own folders
            return super()._finalize_training(*args, **kwargs)

    def _load_best_model(self) -> None:
        path = self.state.best_model_checkpoint
        if sources.is_stock_folder(path):
            return super()._load_best_model()  # it is a folder of the job that was taken over
        names = "storage_options", "process_group", "buffers"
        shared: dict[str, Any] = {name: self.checkpoint_options.get(name) for name in names}
        with Checkpointer(self._url, {"model": model_of(self)}, read_only=True, **shared) as reader:
            reader.restore(path, only=["model"])

    def _close(self, failing: bool = False) -> None:
        rank = self._rank
        self._rank = None
        if rank:
            rank.close(failing)

    # The run and the state

    @property
    def _storage_options(self) -> Mapping[str, Any] | None:
        return self.checkpoint_options.get("storage_options")

    def _url_for(self, trial: Any) -> str:
        folder = self._get_output_dir(trial)
        if self.checkpoint_url is None:
            return os.path.join(folder, RUN_FOLDER)
        url = os.fspath(self.checkpoint_url)
        if trial is None:
            return url
        return f"{url}/{os.path.basename(folder)}"

    def _options(self) -> dict[str, Any]:
        is_peft = hasattr(self.accelerator.unwrap_model(self.model), "peft_config")
        schedule = None
        if self.args.save_strategy == "no":
            schedule = Schedule()
        return {
            "schedule": schedule,
            "keep": best.keep_for(self.args),
            "incremental": is_peft,
        } | self.checkpoint_options


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, with the arguments of `TrainerMixin` too."""
