"""What `save_pretrained` puts beside the weights, as state for an export."""

import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from ckpt_service.interop.convert.pretrained import PRETRAINED_FILES

log = logging.getLogger("ckpt_service")


def pretrained_state(model: Any, processor: Any) -> dict[str, Any]:
    """Give the keys to add to the state. All ranks call this, and take rank 0's files."""
    configs = getattr(model, "config", None), getattr(model, "generation_config", None)
    adapter = getattr(model, "active_peft_config", None)
    with tempfile.TemporaryDirectory() as folder:
        for item in (*configs, adapter, processor) if PartialState().is_main_process else ():
            try:
                getattr(item, "save_pretrained", lambda _: None)(folder)
            except ValueError as error:
                log.warning("an export will lack the %s: %s", type(item).__name__, error)
        files = {file.name: file.read_bytes() for file in sorted(Path(folder).iterdir()) if file.is_file()}
    (files,) = broadcast_object_list([files])
    tensors = {name: torch.from_numpy(np.frombuffer(data, np.uint8).copy()) for name, data in files.items()}
    return {PRETRAINED_FILES: tensors}
