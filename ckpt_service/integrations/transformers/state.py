"""The state that a Trainer saves."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ckpt_service.errors import CheckpointError
from ckpt_service.format import Saved
from ckpt_service.integrations.loop_hooks import LoopHooks
from ckpt_service.integrations.pretrained import pretrained_state
from ckpt_service.integrations.structure import Structure
from ckpt_service.integrations.transformers import trl
from ckpt_service.rank.hooks import OwnSave
from ckpt_service.results import Restored
from ckpt_service.state.deepspeed.counters import Counters
from ckpt_service.state.deepspeed.members import COUNTERS, Bare
from ckpt_service.state.per_rank import PerRank
from ckpt_service.storage.run import Candidate

RECORDS = "trainer"


def only_a_model(path: str) -> CheckpointError:
    return CheckpointError(
        f"{path} was saved with save_only_model=True, so training cannot go on from it: the optimizer and the learning "
        "rate would start again. To train its weights anew, give a new run "
        "checkpoint_options={'init_from': Source(path, only=['model'])}"
    )


def model_of(trainer: Any) -> Any:
    """Give the module that has the weights. A DeepSpeed engine's are in its optimizer."""
    if trainer.is_deepspeed_enabled:
        return Bare(trainer.model_wrapped)
    return trainer.model


class TrainerHooks(LoopHooks):
    """Holds the `state`. With `save_only_model`, that has the optimizer only while it is being restored."""

    def __init__(self, trainer: Any, records: PerRank, locate: Callable[[], dict[str, Any]]) -> None:
        training = {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        if trainer.accelerator.scaler is not None:
            training["scaler"] = trainer.accelerator.scaler
        if trainer.is_deepspeed_enabled:
            training[COUNTERS] = Counters(trainer.model_wrapped)
        self._unsaved = {}
        if trainer.args.save_only_model:
            self._unsaved = training
        self.state = {"model": model_of(trainer), **training, RECORDS: records}
        self.state |= pretrained_state(trainer.accelerator.unwrap_model(trainer.model), trainer.processing_class)
        optional = {}
        if (reference := trl.changing_reference(trainer)) is not None:
            self.state["ref_model"] = reference
            optional["ref_model"] = "the reference model starts again from its first weights"
        # Trainer sets the modules' modes at each step.
        super().__init__(self.state, optional, Structure(trainer.model, [trainer.optimizer], switches=()), locate)
        self.other_source: str | None = None  # of the last restore, unless that was a save of this run
        self._drop_unsaved()

    @contextmanager
    def planning(self, saved: Saved, rank: int, undo: ExitStack, candidate: Candidate) -> Iterator[None]:
        if RECORDS in saved.entries and "optimizer" not in saved.entries:
            raise only_a_model(saved.path)
        self.state |= self._unsaved
        undo.callback(self._drop_unsaved)
        with super().planning(saved, rank, undo, candidate):
            yield

    def on_restore(self, restored: Restored, own: OwnSave | None) -> None:
        self.other_source = None if own else restored.source
        self._drop_unsaved()

    def _drop_unsaved(self) -> None:
        for key in self._unsaved:
            self.state.pop(key, None)
