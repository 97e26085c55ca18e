"""Lightning's own checkpoint, without the model and the optimizers, and all else that its loops keep."""

import copy
import os
from contextlib import ExitStack
from typing import Any

from lightning.pytorch.strategies import FSDPStrategy
from lightning.pytorch.trainer.states import RunningStage

from ckpt_service.integrations.lightning import callbacks
from ckpt_service.integrations.lightning.loaders import Loaders
from ckpt_service.integrations.lightning.logged import Logged
from ckpt_service.integrations.patching import replaced
from ckpt_service.state import random_states
from ckpt_service.state.values.lifted import tensors_in

Entries = dict[str, Any]

# An entry of Lightning's checkpoint with more than this in tensors is stored once, and not by each rank.
_SHARED_BYTES = 1 << 20
# A resume never reads the hyperparameters, which may be objects of any class.
_LEFT_OUT = (
    "optimizer_states",
    "hyper_parameters",
    "hparams_type",
    "datamodule_hyper_parameters",
    "datamodule_hparams_type",
)
# `seed_everything` sets it, and each distributed sampler that Lightning makes takes its seed from it.
_SEED = "PL_GLOBAL_SEED"


class Records:
    """Makes them at a boundary, and gives restored ones to the module, the callbacks and the loops."""

    def __init__(self, trainer: Any, patches: ExitStack) -> None:
        self._trainer = trainer
        self._loop = trainer.fit_loop
        self._connector = trainer._checkpoint_connector
        self._training = Loaders(self._loop, RunningStage.TRAINING, patches)
        self._validation = Loaders(self._loop.epoch_loop.val_loop, RunningStage.VALIDATING, patches)

    def note_start(self) -> None:
        """Call this once the module is set up."""
        self._logged = Logged(self._trainer)
        self._first_schedulers = list(self._trainer.lr_scheduler_configs)

    def dump(self, is_mid_epoch: bool, is_over: bool) -> tuple[Entries, Entries]:
        """Have Lightning make its checkpoint, but gather nothing. Returns this rank's own records, and shared ones."""
        trainer = self._trainer
        weights = self._weights()
        with ExitStack() as stack:
            stack.enter_context(replaced(self._connector, _get_lightning_module_state_dict=lambda: weights))
            stack.enter_context(replaced(trainer.strategy, optimizer_state=lambda _: {}))
            stack.enter_context(replaced(self._loop, on_save_checkpoint=dict))  # the bookmarks have the loaders' states
            dumped = self._connector.dump_checkpoint(weights_only=False)
        live = [key for key, item in dumped.items() if item is weights]
        entries = {key: item for key, item in dumped.items() if key not in (*live, *_LEFT_OUT)}
        shared = {key: entries.pop(key) for key in list(entries) if _nbytes(entries[key]) > _SHARED_BYTES}
        own = {
            "entries": entries,
            "live": live,
            "ranks": trainer.world_size,
            "seed": os.environ.get(_SEED),
            "is_mid_epoch": is_mid_epoch,
            "is_over": is_over,
            "should_stop": trainer.should_stop,
            "training": self._training.state_dict(is_mid_epoch),
            "validation": self._validation.state_dict(False),
            "logged": self._logged.state_dict(),
        }
        return own, shared

    def take_up(self, own: Entries, shared: Entries) -> None:
        """Put the loops where they were, and make the loaders. Those stay as they are until `go_on`."""
        if own.get("seed") is not None:
            os.environ[_SEED] = own["seed"]
        with random_states.preserved():
            self._load(own, shared)
            if "training" not in own:
                self._upgrade(own)
            self._training.remake(own["training"])
            self._validation.remake(own["validation"])
            if "starts" in own:
                self._upgrade_places(own)
            self._load_datamodule(own, shared)
        self._training.is_held = True
        self._validation.is_held = True
        is_lasting = not own["is_over"] or callbacks.has_stopped_for_good(self._trainer)
        self._trainer.should_stop = own["should_stop"] and is_lasting

    def take_up_again(self, own: Entries, shared: Entries) -> None:
        """Undo what the hooks have counted on being told again that the epoch starts."""
        self._load(own, shared)

    def go_on(self, own: Entries) -> None:
        """Give the loaders their places. In the middle of an epoch, this starts their iterators."""
        trainer = self._trainer
        self._training.is_held = False
        self._validation.is_held = False
        batches = None
        old_size = own["training"].get("batch_size", self._training.batch_size)
        is_recut = (own["ranks"], old_size) != (trainer.world_size, self._training.batch_size)
        if own["is_mid_epoch"] and (is_recut or "starts" in own):
            progress = self._loop.epoch_loop.batch_progress.current
            samples = progress.completed * own["ranks"] * old_size
            batches = samples // (trainer.world_size * self._training.batch_size)
            if is_recut:
                batches = min(batches, max(trainer.num_training_batches - 1, 0))
                batches -= batches % trainer.accumulate_grad_batches
            progress.ready = batches
            progress.started = batches
            progress.processed = batches
            progress.completed = batches
        self._validation.go_to(own["validation"])
        self._training.go_to(own["training"], batches)

    def _load(self, own: Entries, shared: Entries) -> None:
        trainer = self._trainer
        connector = self._connector
        with replaced(connector, _loaded_checkpoint=self._checkpoint(own, shared)):
            trainer.lightning_module.on_load_checkpoint(connector._loaded_checkpoint)
            connector.restore_datamodule()
            connector.restore_callbacks()
            connector.restore_precision_plugin_state()
            connector.restore_loops()
            callbacks.resume_averaging(trainer, self._first_schedulers)
            connector.restore_lr_schedulers()
        for loop in (self._loop, self._loop.epoch_loop, self._loop.epoch_loop.val_loop):
            loop.on_iteration_done()  # so that they go on as if they had never stopped, with no step of a restart
        if "logged" in own:
            self._logged.load_state_dict(copy.deepcopy(own["logged"]), is_own=own["ranks"] == trainer.world_size)

    def _load_datamodule(self, own: Entries, shared: Entries) -> None:
        with replaced(self._connector, _loaded_checkpoint=self._checkpoint(own, shared)):
            self._connector.restore_datamodule()

    def _checkpoint(self, own: Entries, shared: Entries) -> Entries:
        """Whoever loads an entry may go on to change it, and it may have to be loaded again."""
        return copy.deepcopy(own["entries"]) | shared | dict.fromkeys(own["live"], self._weights())

    def _weights(self) -> dict[str, Any]:
        """For the hooks. FSDP1 would gather them."""
        if isinstance(self._trainer.strategy, FSDPStrategy):
            return {}
        return self._trainer.lightning_module.state_dict()

    def _upgrade(self, own: Entries) -> None:
        """Complete the records of release 0.2.0. It saved after an epoch's first hooks, and at the very end."""
        epoch = self._trainer.current_epoch
        made_with = {"epoch": epoch, "reloaded_at": epoch, "random_states": random_states.capture()}
        own["training"] = {"made_with": made_with, "bookmarks": []}
        own["validation"] = {"made_with": None, "bookmarks": []}
        own["is_mid_epoch"] = not own["is_over"]
        own["should_stop"] = False

    def _upgrade_places(self, own: Entries) -> None:
        if not own["is_mid_epoch"]:
            return
        stateful = iter(own["entries"]["loops"]["fit_loop"]["state_dict"].get("combined_loader", ()))
        pairs = zip(self._training.bookmarks, own["starts"], strict=False)
        bookmarks = [bookmark.upgraded(start, stateful) for bookmark, start in pairs]
        own["training"] |= {"bookmarks": bookmarks, "taken": 0, "consumed": []}


def _nbytes(entry: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(entry).values())
