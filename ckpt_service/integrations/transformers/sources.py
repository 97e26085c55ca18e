"""What `resume_from_checkpoint` stands for."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from transformers.trainer_utils import get_last_checkpoint

from ckpt_service.errors import CheckpointError
from ckpt_service.format import Saved
from ckpt_service.integrations.transformers.state import RECORDS, only_a_model
from ckpt_service.interop.opening import with_saved
from ckpt_service.source import Source
from ckpt_service.state.values import codec
from ckpt_service.storage.run import list_checkpoints

STATE_FILE = "trainer_state.json"
# A folder with more than the model has one of these. The second is DeepSpeed's.
_OF_TRAINING = ("scheduler.pt", "latest")


class Start(NamedTuple):
    """With neither, a job starts from its run's latest checkpoint, if it has one."""

    stock_folder: str | None
    path: str | None  # of a checkpoint or a run of ours


def is_stock_folder(path: str) -> bool:
    return os.path.isfile(os.path.join(path, STATE_FILE))


def choose(asked: Any, url: str, storage_options: Mapping[str, Any] | None, output_dir: str) -> Start:
    is_empty = not list_checkpoints(url, storage_options=storage_options)
    path = None
    if asked and asked is not True:
        path = os.fspath(asked)
    if asked is True and is_empty and os.path.isdir(output_dir):
        path = get_last_checkpoint(output_dir)
    is_stock = path is not None and is_stock_folder(path)
    if (is_stock or not asked) and not is_empty:
        raise CheckpointError(
            f"{url} already has checkpoints. Call train(resume_from_checkpoint=True) to go on from them, "
            "or give a new run a new output_dir or checkpoint_url"
        )
    if not (path and is_stock):
        return Start(None, path)
    if not any(os.path.isfile(os.path.join(path, name)) for name in _OF_TRAINING):
        raise only_a_model(path)
    return Start(path, None)


def found_batch_size(path: str, storage_options: Mapping[str, Any] | None) -> int | None:
    """Give the size that `auto_find_batch_size` had come down to. It is needed before anything is restored."""

    def read(saved: Saved, _: Source) -> int | None:
        (data,) = saved.rank_values((RECORDS,), [0])
        if not data:
            return None
        return json.loads(codec.decode(data, saved.path)["state"])["train_batch_size"]

    with suppress(CheckpointError):  # the restore reports it, or falls back
        return with_saved(Source(path, storage_options=storage_options), None, read)
    return None
