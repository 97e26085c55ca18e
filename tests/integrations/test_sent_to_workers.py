"""A worker that is no fork, as from Python 3.14 on, is sent the dataset, the collator, and all that those refer to."""

import multiprocessing
from itertools import islice

import lightning
import pytest
import torch
from torch.utils.data import DataLoader, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

from ckpt_service import Schedule
from ckpt_service.integrations import plugin
from ckpt_service.integrations.lightning import CheckpointCallback
from ckpt_service.integrations.places.bookmark import Bookmark
from ckpt_service.state.values import codec
from tests.support import forks, loader_workers, local
from tests.support.frameworks import Crash
from tests.support.table import data
from tests.support.table.lightning import Task
from tests.support.zoo import assert_same


def with_a_fork_server(function, *args):
    """The server makes the imports once for all workers."""
    multiprocessing.set_start_method("forkserver", force=True)
    multiprocessing.set_forkserver_preload([__name__])
    plugin.default_transport = lambda: local.TRANSPORT
    with loader_workers.ended():
        function(*args)


def resumes_exactly():
    def bookmark(kind, **options):
        torch.manual_seed(0)
        rows = data.Augmented()
        rows.sampler = torch.utils.data.RandomSampler(rows)  # so the sampler is sent too
        return Bookmark(kind(rows, 2, sampler=rows.sampler, num_workers=2, **options))

    for kind, options in ((DataLoader, {}), (DataLoader, {"persistent_workers": True}), (StatefulDataLoader, {})):
        whole = list(bookmark(kind, **options))
        first = bookmark(kind, **options)
        batches = list(islice(first, 3))
        saved = codec.decode(codec.encode(first.state_dict(0), ("place",)), "place")
        second = bookmark(kind, **options)
        torch.manual_seed(7)
        second.load_state_dict(saved)
        torch.testing.assert_close([*batches, *second], whole, rtol=0, atol=0)


@pytest.mark.slow
def test_a_pass_resumes_exactly():
    assert forks.statuses_of(with_a_fork_server, resumes_exactly) == [0]


class Collating(lightning.LightningDataModule):
    """Its method is the collator, so each worker is sent the trainer."""

    def collate(self, samples):
        return default_collate(samples)

    def train_dataloader(self):
        return DataLoader(data.Augmented(), 4, shuffle=True, num_workers=1, collate_fn=self.collate)

    val_dataloader = train_dataloader


class Crashing(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 3:
            raise Crash


def fit(*callbacks):
    torch.manual_seed(0)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"accelerator": "cpu", "max_epochs": 2, "enable_checkpointing": bool(callbacks), **quiet}
    lightning.Trainer(callbacks=list(callbacks), **options).fit(task := Task(), datamodule=Collating())
    return task.state_dict()


def fits_exactly(url):
    with pytest.raises(Crash):
        fit(CheckpointCallback(url, schedule=Schedule(2)), Crashing())
    assert_same(fit(CheckpointCallback(url)), fit())


@pytest.mark.slow
@pytest.mark.soak
def test_lightning_resumes_exactly_when_its_trainer_is_sent(tmp_path):
    assert forks.statuses_of(with_a_fork_server, fits_exactly, tmp_path) == [0]
