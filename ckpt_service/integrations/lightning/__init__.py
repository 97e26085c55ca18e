"""Lightning, with its checkpoints in a run of ckpt-service."""

import os
from typing import Any

from lightning.pytorch.callbacks import Checkpoint

from ckpt_service.integrations.lightning.fit import Fit

__all__ = ["CheckpointCallback"]


class CheckpointCallback(Checkpoint):
    """Saves in the background, and makes `fit` go on from the run's latest checkpoint. It replaces `ModelCheckpoint`.

    Args:
        url: The run: a path or an fsspec URL that every rank reaches.
        options: Those of `Checkpointer`. With no `schedule` it saves after each epoch. It always saves at the end.
    """

    best_model_path = ""  # Lightning looks here for ckpt_path="best"

    def __init__(self, url: str | os.PathLike[str], **options: Any) -> None:
        self.url = url
        self.options = options
        self._fit: Fit | None = None
        self._ended_at: int | None = None  # the step of the last `fit` that has returned

    def __getstate__(self) -> dict[str, Any]:
        """A loader's worker that is no fork may be sent the trainer, with its callbacks."""
        return vars(self) | {"_fit": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and not trainer.fast_dev_run:
            self._let_go()
            is_going_on = trainer.global_step == self._ended_at and not trainer.ckpt_path
            self._ended_at = None
            self._fit = Fit(trainer, self.url, self.options, is_going_on)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._ended_at = trainer.global_step or None
        # Lightning asks the first of them for the best model. This list is being gone through, so it stays as it is.
        trainer.callbacks = sorted(trainer.callbacks, key=lambda callback: callback is self)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._let_go()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._let_go()

    def _let_go(self) -> None:
        fit = self._fit
        self._fit = None
        if fit:
            fit.patches.close()
