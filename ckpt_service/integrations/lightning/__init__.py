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

    def __init__(self, url: str | os.PathLike[str], **options: Any) -> None:
        self.url = url
        self.options = options
        self._fit: Fit | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._let_go()
            self._fit = Fit(trainer, self.url, self.options)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._let_go()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._let_go()

    def _let_go(self) -> None:
        fit, self._fit = self._fit, None
        if fit:
            fit.patches.close()
