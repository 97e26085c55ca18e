"""Hugging Face's Trainer, with its checkpoints in a run of ckpt-service.

It overrides private methods of `transformers.Trainer`, and calls each of them. Stock Trainer plans its epochs before it
has an optimizer. The plan must come from the very checkpoint that is restored, so here the optimizer is made first.
"""

import json
import logging
import math
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from torch.utils.data import BatchSampler
from transformers.trainer_callback import ExportableState, TrainerState
from transformers.trainer_utils import get_last_checkpoint

from ckpt_service.errors import CheckpointError
from ckpt_service.integrations.plugin import loop_state, open_rank, require
from ckpt_service.integrations.pretrained import pretrained_state
from ckpt_service.options import Keep, Schedule
from ckpt_service.rank import signals
from ckpt_service.rank.checkpointer import Checkpointer
from ckpt_service.rank.exits import is_failure
from ckpt_service.rank.rank import Rank
from ckpt_service.state import random_states
from ckpt_service.storage.run import RUN_FOLDER, list_checkpoints

__all__ = ["Trainer", "TrainerMixin"]

log = logging.getLogger("ckpt_service")

_STATE_FILE = "trainer_state.json"
# The metric by which Keep spares Trainer's best checkpoint: its step, and -1 for one that was not the best so far.
_BEST = "trainer_best_step"
_OVERRIDDEN = (
    *("set_initial_training_values", "_init_training_state", "_prepare_for_training", "_run_epoch", "_load_rng_state"),
    *("get_resumed_dataloader", "_maybe_log_save_evaluate", "_save_checkpoint", "_finalize_training"),
    "_load_best_model",
)

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class _Rewound(Exception):
    """Leaves an epoch, since an operator has restored another step."""


@dataclass
class _Epoch:
    """Where an epoch was taken up: at `first_step` of the run, with `samples` of its data used."""

    number: int
    first_step: int
    samples: int = 0
    steps: float = math.inf  # that it has from there on


class _Rest:
    """A sampler without its first samples."""

    def __init__(self, sampler: Any, skipped: int) -> None:
        self.sampler, self._skipped = sampler, skipped

    def __iter__(self) -> Iterator[Any]:
        return islice(self.sampler, self._skipped, None)

    def __len__(self) -> int:
        return max(len(self.sampler) - self._skipped, 0)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)


class TrainerMixin(_Base):
    """Makes a subclass of `transformers.Trainer` save in the background. List it first: `class T(TrainerMixin, Base)`.

    Args:
        checkpoint_url: The run: a path or an fsspec URL. By default, the folder `ckpt-service` in `output_dir`.
        checkpoint_options: Options of `Checkpointer`. By default `keep` follows `save_total_limit`, and a PEFT model
            is `incremental`.
    """

    control: Any
    lr_scheduler: Any
    _state: dict[str, Any]
    _random_states: Any  # as restored, until the first epoch has ended
    _stock_folder: Any
    _source: Any

    def __init__(
        self,
        *args: Any,
        checkpoint_url: str | os.PathLike[str] | None = None,
        checkpoint_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        require(transformers.Trainer, f"transformers {transformers.__version__}", *_OVERRIDDEN)
        self.checkpoint_url, self.checkpoint_options = checkpoint_url, dict(checkpoint_options or {})
        self._rank: Rank | None = None
        super().__init__(*args, **kwargs)
        if self.is_deepspeed_enabled:
            raise CheckpointError("this Trainer cannot checkpoint a DeepSpeed engine. Use FSDP, or the stock Trainer")

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train. With `resume_from_checkpoint=True` it goes on from the run's latest checkpoint.

        If the run is empty, it goes on from stock Trainer's last folder in `output_dir`, or else starts anew. A path
        may name such a folder, or a checkpoint of ours.
        """
        self._url = self._url_for(trial)
        is_empty = not self._checkpoints()
        source = (
            os.fspath(resume_from_checkpoint)
            if isinstance(resume_from_checkpoint, os.PathLike)
            else resume_from_checkpoint
        )
        if source is True and is_empty and os.path.isdir(self.args.output_dir):
            source = get_last_checkpoint(self.args.output_dir) or True
        is_stock = isinstance(source, str) and os.path.isfile(os.path.join(source, _STATE_FILE))
        if (is_stock or not source) and not is_empty:
            raise CheckpointError(
                f"{self._url} already has checkpoints. Call train(resume_from_checkpoint=True) to go on from them, "
                "or give a new run a new output_dir or checkpoint_url"
            )
        self._stock_folder, self._source = (source, None) if is_stock else (None, source)
        try:
            return super().train(self._stock_folder, trial, *args, **kwargs)
        finally:
            self._close(failing=is_failure(sys.exception()))

    # Starting

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        values = super().set_initial_training_values(args, dataloader)
        epochs, self._epoch_steps, examples, samples, self._step_samples, batches, max_steps = values
        self._close(failing=True)  # auto_find_batch_size starts again
        self._prepared = super()._prepare_for_training(max_steps, dataloader, self._stock_folder)
        self._saved: dict[str, Any] | None = None  # until the loop has taken it up
        self._epoch, self._best_step, self._random_states = _Epoch(0, 0), None, None
        self._rank = open_rank(self._url, self._live_state(), self._options())
        self._rank.restore(self._source if isinstance(self._source, str) else None, None, None, True)
        self._random_states = self._saved and random_states.capture()
        if self._saved and self._saved["step_samples"] != self._step_samples and batches:
            epochs, max_steps = self._replan(self._saved, epochs, max_steps, examples)
        return epochs, self._epoch_steps, examples, samples, self._step_samples, batches, max_steps

    def _init_training_state(self, *args: Any) -> tuple[int, int]:
        self._state_arguments = args
        if self._saved:
            self._take_up(self._saved)
            return self._epoch.number, 0
        number, batches = super()._init_training_state(*args)
        steps = batches // self.args.gradient_accumulation_steps
        self._epoch = _Epoch(number, self.state.global_step, steps * self._step_samples)
        return number, batches

    def _prepare_for_training(self, *_: Any) -> Any:
        return self._prepared

    def _take_up(self, saved: dict[str, Any]) -> None:
        max_steps, epoch_steps, epochs, _, trial = self._state_arguments
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, _STATE_FILE).write_text(saved["state"], encoding="utf-8")
            super()._init_training_state(max_steps, epoch_steps, epochs, folder, trial)
        samples = 0 if self.args.ignore_data_skip else saved["samples"]
        self._epoch, self._best_step = _Epoch(saved["epoch"], saved["step"], samples), saved["best_step"]

    def _replan(self, saved: dict[str, Any], epochs: int, max_steps: int, examples: int) -> tuple[int, int]:
        """Count the epochs and steps anew, since a step now takes another number of samples."""
        to_steps = math.floor if self.args.dataloader_drop_last else math.ceil
        left = to_steps(max(examples - saved["samples"], 0) / self._step_samples)
        if self.args.max_steps > 0:
            return saved["epoch"] + 1 + max(
                0, math.ceil((max_steps - saved["step"] - left) / self._epoch_steps)
            ), max_steps
        max_steps = (
            saved["step"] + left + math.ceil((self.args.num_train_epochs - saved["epoch"] - 1) * self._epoch_steps)
        )
        if self._created_lr_scheduler:
            progress, rates = self.lr_scheduler.state_dict(), [group["lr"] for group in self.optimizer.param_groups]
            self.lr_scheduler = None
            self.create_scheduler(max_steps)
            self.lr_scheduler.load_state_dict(progress)
            self.callback_handler.lr_scheduler = self._state["scheduler"] = self.lr_scheduler
            for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
        return epochs, max_steps

    # Training

    def _run_epoch(self, *, epoch: int, **arguments: Any) -> None:
        """Run the run's own epochs up to this one. There are several, or none, after an operator's restore."""
        while self._epoch.number <= epoch and not self.control.should_training_stop:
            if self.state.global_step >= self.state.max_steps:
                self.control.should_training_stop = True
                return
            number = self._epoch.number
            try:
                with self._rest_of_epoch(arguments) as own:
                    super()._run_epoch(**own | {"epoch": number, "epochs_trained": number})
            except _Rewound:
                assert self._saved
                self._take_up(self._saved)
                self.control.should_training_stop = False
            else:
                self._epoch = _Epoch(number + 1, self.state.global_step)
            if self._epoch.number <= epoch:
                self.control = self.callback_handler.on_epoch_begin(self.args, self.state, self.control)

    @contextmanager
    def _rest_of_epoch(self, arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Give the arguments with which stock Trainer runs what is left of the epoch."""
        epoch, loader, per_step = self._epoch, arguments["train_dataloader"], self.args.gradient_accumulation_steps
        if saved := self._saved:
            self._tr_loss.fill_(saved["loss"])
            self._total_loss_scalar -= saved["loss"]
            self._globalstep_last_logged, self.current_flos, self._saved = saved["logged_step"], saved["flos"], None
            random_states.put_back(self._random_states)
        steps, odd = divmod(epoch.samples, self._step_samples)
        batcher = _batch_sampler(loader) if odd else None
        if odd and batcher is None:
            log.warning("the loader cannot skip single samples, so %d of this epoch are used again", odd)
            epoch.samples -= odd
        self._has_skipped, self._last_step, more = batcher is not None, epoch.first_step, {}
        if batcher:
            batcher.sampler = _Rest(batcher.sampler, epoch.samples)
            steps = self._epoch_steps - math.ceil(len(loader) / per_step)
            more["steps_in_epoch"] = steps * per_step + len(loader)
        epoch.steps = self._epoch_steps - steps
        resumed = self._url if self._random_states else self._stock_folder
        try:
            yield (
                arguments
                | more
                | {"steps_trained_in_current_epoch": steps * per_step, "resume_from_checkpoint": resumed}
            )
        finally:
            self._stock_folder = None
            self._random_states = self._saved and self._random_states
            if batcher:
                batcher.sampler = batcher.sampler.sampler

    def get_resumed_dataloader(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        return dataloader if self._has_skipped else super().get_resumed_dataloader(dataloader, *args, **kwargs)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._random_states:
            random_states.put_back(self._random_states)
        else:
            super()._load_rng_state(checkpoint)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Trainer calls this after each step, and again after each epoch."""
        step, epoch = self.state.global_step, self._epoch
        is_after_epoch, self._last_step = step == self._last_step, step
        if is_after_epoch and step - epoch.first_step >= epoch.steps:
            self._epoch = _Epoch(epoch.number + 1, step)
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if is_after_epoch or not (rank := self._rank):
            return
        rank.step(step, None)
        if self._saved:
            self._random_states = random_states.capture()
            raise _Rewound
        if rank.should_stop:
            self.control.should_training_stop = True
            if signals.received(rank):
                self._close()

    def _save_checkpoint(self, *_: Any, **__: Any) -> None:
        if not self._rank:
            return
        step = self.state.global_step
        self.store_flos()
        if self.state.best_global_step == step:
            self._best_step = step
        logs = [entry for entry in self.state.log_history[-4:] if entry.get("step") == step]
        metrics = {name: value for entry in logs for name, value in entry.items() if isinstance(value, float)}
        if self.args.metric_for_best_model:
            metrics[_BEST] = step if self._best_step == step else -1
        self._rank.save(step, "sharded", metrics)
        if callable(getattr(getattr(self.optimizer, "optimizer", None), "train", None)):
            self._rank.saver.fence()  # a schedule-free optimizer swaps the weights before the next forward pass

    # Ending

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._close()
        scored = [info for info in self._checkpoints() if info.is_good and _BEST in info.metrics]
        best = [info.path for info in scored if info.step == self._best_step]
        self.state.best_model_checkpoint = best[-1] if best else self.state.best_model_checkpoint
        return super()._finalize_training(*args, **kwargs)

    def _load_best_model(self) -> None:
        if self._best_step is None:
            return super()._load_best_model()  # it is a folder of the job that was taken over
        shared = {name: self.checkpoint_options.get(name) for name in ("storage_options", "process_group", "buffers")}
        with Checkpointer(self._url, {"model": self.model}, read_only=True, **shared) as reader:
            reader.restore(step=self._best_step, only=["model"])

    def _close(self, failing: bool = False) -> None:
        rank, self._rank = self._rank, None
        if rank:
            rank.close(failing)

    # The run and the state

    def _url_for(self, trial: Any) -> str:
        folder = self._get_output_dir(trial)
        if self.checkpoint_url is None:
            return os.path.join(folder, RUN_FOLDER)
        return os.fspath(self.checkpoint_url) + (f"/{os.path.basename(folder)}" if trial is not None else "")

    def _checkpoints(self) -> list[Any]:
        return list_checkpoints(self._url, storage_options=self.checkpoint_options.get("storage_options"))

    def _options(self) -> dict[str, Any]:
        best = {"best": 1, "metric": _BEST, "mode": "max"} if self.args.metric_for_best_model else {}
        keep = Keep(last=limit, **best) if (limit := self.args.save_total_limit) else None  # type: ignore[arg-type]
        is_peft = hasattr(self.accelerator.unwrap_model(self.model), "peft_config")
        schedule = Schedule() if self.args.save_strategy == "no" else None
        return {"schedule": schedule, "keep": keep, "incremental": is_peft, **self.checkpoint_options}

    def _live_state(self) -> dict[str, Any]:
        more = {"optimizer": self.optimizer, "scheduler": self.lr_scheduler, "scaler": self.accelerator.scaler}
        more = {} if self.args.save_only_model else {key: item for key, item in more.items() if item is not None}
        more["trainer"] = loop_state(self._records, self._on_records)
        more |= pretrained_state(self.accelerator.unwrap_model(self.model), self.processing_class)
        self._state = {"model": self.model, **more}
        return self._state

    def _records(self) -> dict[str, Any]:
        if not hasattr(self, "_tr_loss"):
            return {}
        stateful = [one for one in (*self.callback_handler.callbacks, self.control) if isinstance(one, ExportableState)]
        callbacks, step = TrainerState(stateful_callbacks=stateful).stateful_callbacks, self.state.global_step
        return {
            "state": json.dumps(vars(self.state) | {"stateful_callbacks": callbacks}),
            "step": step,
            "epoch": self._epoch.number,
            "samples": self._epoch.samples + (step - self._epoch.first_step) * self._step_samples,
            "step_samples": self._step_samples,
            "best_step": self._best_step,
            "loss": self._tr_loss.item(),  # since the last line of the log
            "logged_step": self._globalstep_last_logged,
            "flos": self.current_flos,
        }

    def _on_records(self, records: dict[str, Any]) -> None:
        self._saved = records


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, with the arguments of `TrainerMixin` too."""


def _batch_sampler(loader: Any) -> Any:
    """Find the sampler that makes batches of single indexes, inside Accelerate's wrappers."""
    sampler = getattr(loader, "batch_sampler", None)
    while sampler is not None and type(sampler) is not BatchSampler:
        sampler = getattr(sampler, "batch_sampler", None)
    return sampler if sampler is not None and hasattr(sampler.sampler, "__len__") else None
