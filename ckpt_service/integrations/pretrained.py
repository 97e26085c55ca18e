"""A tokenizer's or processor's files, as state for an export. The model's own configs are saved with the model."""

import logging
import tempfile
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from ckpt_service.interop.convert.documents import PRETRAINED_FILES, without_configs
from ckpt_service.state.pretrained.models import files_in

log = logging.getLogger("ckpt_service")


class _Files:
    """Files that a restore does not replace, so that an export has those of the job that made its weights."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self._tensors = {name: torch.from_numpy(np.frombuffer(data, np.uint8).copy()) for name, data in files.items()}

    def state_dict(self) -> dict[str, torch.Tensor]:
        return self._tensors

    def load_state_dict(self, saved: dict[str, torch.Tensor]) -> None:
        """Take the saved tokenizer only if this job was given none."""
        self._tensors = self._tensors or without_configs(saved)


def pretrained_state(model: Any, processor: Any) -> dict[str, Any]:
    """Give the keys to add to the state. All ranks call this, and take rank 0's files."""
    # A module of the user's may carry a config, with no `save_pretrained` of its own.
    config = None
    if not hasattr(model, "save_pretrained"):
        config = getattr(model, "config", None)
    files: dict[str, bytes] = {}
    if PartialState().is_main_process:
        files = _files_of(config) | _files_of(processor)
    (files,) = broadcast_object_list([files])
    return {PRETRAINED_FILES: _Files(files)}


def _files_of(item: Any) -> dict[str, bytes]:
    if not hasattr(item, "save_pretrained"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            item.save_pretrained(folder)
        except ValueError as error:
            log.warning("an export will lack the %s: %s", type(item).__name__, error)
            return {}
        return files_in(folder)
