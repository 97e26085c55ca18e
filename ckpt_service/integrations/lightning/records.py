"""Lightning's own checkpoint, without the model and the optimizers, and all else that its loops keep.

The place in the training data is apart from the rest, since a rollback leaves it where it is. At a restore, its counts
of epochs and batches are laid over those in Lightning's checkpoint.
"""

import copy
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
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
# The parts of the fit loop's state that count data, and not optimizer steps.
_EPOCHS = "epoch_progress"
_PROGRESS = (_EPOCHS, "epoch_loop.batch_progress")


@dataclass
class Dump:
    own: Entries = field(default_factory=dict)  # this rank's records
    shared: Entries = field(default_factory=dict)
    data: Entries = field(default_factory=dict)  # this rank's place in the training data

    @property
    def has_skipped(self) -> bool:
        """Whether the data is elsewhere than when the records were made."""
        return any(counts != self.fit_loop[name] for name, counts in self.data["progress"].items())

    @property
    def missed_epochs(self) -> range:
        """Those that the data has begun since."""
        if not self.has_skipped:
            return range(0)
        saved = self.fit_loop[_EPOCHS]["current"]["started"]
        return range(saved, self.data["progress"][_EPOCHS]["current"]["started"])

    @property
    def fit_loop(self) -> Entries:
        return self.own["entries"]["loops"]["fit_loop"]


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

    def dump(self, is_mid_epoch: bool, is_over: bool) -> Dump:
        """Have Lightning make its checkpoint, but gather nothing."""
        trainer = self._trainer
        drawn = random_states.capture()
        weights = self._weights()
        with ExitStack() as stack:
            stack.enter_context(replaced(self._connector, _get_lightning_module_state_dict=lambda: weights))
            stack.enter_context(replaced(trainer.strategy, optimizer_state=lambda _: {}))
            stack.enter_context(replaced(self._loop, on_save_checkpoint=dict))  # the bookmarks have the loaders' states
            dumped = self._connector.dump_checkpoint(weights_only=False)
        live = [key for key, item in dumped.items() if item is weights]
        entries = {key: item for key, item in dumped.items() if key not in (*live, *_LEFT_OUT)}
        of_data = {"epoch": entries["epoch"]}
        if (name := type(trainer.datamodule).__qualname__) in entries:
            of_data[name] = entries.pop(name)
        shared = {key: entries.pop(key) for key in list(entries) if _nbytes(entries[key]) > _SHARED_BYTES}
        own = {
            "entries": entries,
            "live": live,
            "ranks": trainer.world_size,
            "is_mid_epoch": is_mid_epoch,
            "is_over": is_over,
            "should_stop": trainer.should_stop,
            "validation": self._validation.state_dict(False),
            "logged": self._logged.state_dict(),
        }
        data = {
            "entries": of_data,
            "progress": {name: entries["loops"]["fit_loop"][name] for name in _PROGRESS},
            "ranks": trainer.world_size,
            "seed": os.environ.get(_SEED),
            "is_mid_epoch": is_mid_epoch,
            "loaders": self._training.state_dict(is_mid_epoch),
            "random_states": drawn,
        }
        return Dump(own, shared, data)

    def take_up(self, dump: Dump) -> None:
        """Put the loops where they were, and make the loaders. Those stay as they are until `go_on`."""
        own = dump.own
        if "validation" not in own:
            _upgrade(dump)
        data = dump.data
        if data["seed"] is not None:
            os.environ[_SEED] = data["seed"]
        with random_states.preserved():
            self._load(dump)
            self._training.remake(data["loaders"])
            self._validation.remake(own["validation"])
            if "starts" in data:
                self._upgrade_places(dump)
            self._load_datamodule(dump)
        self._training.is_held = True
        self._validation.is_held = True
        is_lasting = not own["is_over"] or callbacks.has_stopped_for_good(self._trainer)
        self._trainer.should_stop = own["should_stop"] and is_lasting

    def take_up_again(self, dump: Dump) -> None:
        """Undo what the hooks have counted on being told again that the epoch starts."""
        self._load(dump)

    def start_missed_epochs(self, dump: Dump, start_epoch: Callable[[], None]) -> None:
        """What their hooks change stays, such as a layer that they thaw. Only the data has had those changes."""
        progress = self._loop.epoch_progress
        for epoch in dump.missed_epochs:
            with replaced(progress.current, processed=epoch, completed=epoch):
                start_epoch()
        progress.load_state_dict(dump.data["progress"][_EPOCHS])
        self._load_datamodule(dump)

    def go_on(self, dump: Dump) -> None:
        """Give the loaders their places. In the middle of an epoch, this starts their iterators."""
        trainer = self._trainer
        data = dump.data
        self._training.is_held = False
        self._validation.is_held = False
        batches = None
        old_size = data["loaders"].get("batch_size", self._training.batch_size)
        is_recut = (data["ranks"], old_size) != (trainer.world_size, self._training.batch_size)
        if data["is_mid_epoch"] and (is_recut or "starts" in data):
            progress = self._loop.epoch_loop.batch_progress.current
            samples = progress.completed * data["ranks"] * old_size
            batches = samples // (trainer.world_size * self._training.batch_size)
            if is_recut:
                batches = min(batches, max(trainer.num_training_batches - 1, 0))
                batches -= batches % trainer.accumulate_grad_batches
            progress.ready = batches
            progress.started = batches
            progress.processed = batches
            progress.completed = batches
        self._validation.go_to(dump.own["validation"])
        self._training.go_to(data["loaders"], batches)

    def _load(self, dump: Dump) -> None:
        trainer = self._trainer
        connector = self._connector
        with replaced(connector, _loaded_checkpoint=self._checkpoint(dump)):
            trainer.lightning_module.on_load_checkpoint(connector._loaded_checkpoint)
            connector.restore_datamodule()
            connector.restore_callbacks()
            connector.restore_precision_plugin_state()
            connector.restore_loops()
            callbacks.resume_averaging(trainer, self._first_schedulers)
            connector.restore_lr_schedulers()
        for loop in (self._loop, self._loop.epoch_loop, self._loop.epoch_loop.val_loop):
            loop.on_iteration_done()  # so that they go on as if they had never stopped, with no step of a restart
        if logged := dump.own.get("logged"):
            has_left_epoch = bool(dump.missed_epochs) or dump.own["is_mid_epoch"] != dump.data["is_mid_epoch"]
            has_sums = dump.own["ranks"] == trainer.world_size and not has_left_epoch
            self._logged.load_state_dict(copy.deepcopy(logged), has_sums)

    def _load_datamodule(self, dump: Dump) -> None:
        with replaced(self._connector, _loaded_checkpoint=self._checkpoint(dump)):
            self._connector.restore_datamodule()

    def _checkpoint(self, dump: Dump) -> Entries:
        """Whoever loads an entry may go on to change it, and it may have to be loaded again."""
        entries = copy.deepcopy(dump.own["entries"])
        entries["loops"]["fit_loop"] |= copy.deepcopy(dump.data["progress"])
        live = dict.fromkeys(dump.own["live"], self._weights())
        return entries | dump.shared | copy.deepcopy(dump.data["entries"]) | live

    def _weights(self) -> dict[str, Any]:
        """For the hooks. FSDP1 would gather them."""
        if isinstance(self._trainer.strategy, FSDPStrategy):
            return {}
        return self._trainer.lightning_module.state_dict()

    def _upgrade_places(self, dump: Dump) -> None:
        data = dump.data
        if not data["is_mid_epoch"]:
            return
        stateful = iter(dump.fit_loop["state_dict"].get("combined_loader", ()))
        pairs = zip(self._training.bookmarks, data["starts"], strict=False)
        bookmarks = [bookmark.upgraded(start, stateful) for bookmark, start in pairs]
        data["loaders"] |= {"bookmarks": bookmarks, "taken": 0, "consumed": []}


def _upgrade(dump: Dump) -> None:
    """Complete the records of release 0.2.0. It saved after an epoch's first hooks, and at the very end."""
    own = dump.own
    own["validation"] = {"made_with": None, "bookmarks": []}
    own["is_mid_epoch"] = not own["is_over"]
    own["should_stop"] = False
    if dump.data:  # it has skipped ahead
        return
    epoch = dump.fit_loop[_EPOCHS]["current"]["processed"]
    made_with = {"epoch": epoch, "reloaded_at": epoch, "random_states": random_states.capture()}
    dump.data = {
        "entries": {},
        "progress": {},
        "ranks": own["ranks"],
        "seed": own.get("seed"),
        "is_mid_epoch": own["is_mid_epoch"],
        "loaders": {"made_with": made_with, "bookmarks": []},
        "starts": own["starts"],
    }


def _nbytes(entry: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(entry).values())
