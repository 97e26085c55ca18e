"""The checkpointers under test, behind one interface. Each keeps its checksums and defaults unless it says so."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from ckpt_service import Checkpointer, Schedule
from ckpt_service.rank.saving.spread import Spread
from ckpt_service.storage.stores import in_parallel


class Contender:
    """`bucket_folder` is where MinIO keeps its data, for a `url` that is on it."""

    def __init__(self, workload, url, bucket_folder=None):
        self.url = url
        self.bucket_folder = bucket_folder
        model, optimizer = get_state_dict(workload.model, workload.optimizer)
        self.state = {"model": model, "optimizer": optimizer}

    def before_update(self):
        """Wait until the optimizer may change the state."""

    def done(self):
        return self.written.done() and [self.written.result()]

    def wait(self):
        self.written.result()

    def delete(self):
        # MinIO would keep deleted objects for minutes, and they may be in RAM.
        folder = Path(self.path.replace("s3:/", str(self.bucket_folder)))
        in_parallel(Path.unlink, [path for path in folder.iterdir() if path.is_file()])
        shutil.rmtree(folder)

    def delete_beside(self, workload):
        """Delete while training goes on, so that the GPU does not cool down."""
        with ThreadPoolExecutor(1) as thread:
            deleting = thread.submit(self.delete)
            while not deleting.done():
                workload.step()
            deleting.result()
        workload.step()

    def close(self):
        """Free its memory."""


class Ours(Contender):
    name = "ckpt-service"

    def __init__(self, workload, url, bucket_folder=None, **options):
        self.bucket_folder = bucket_folder
        self.ckpt = Checkpointer(url, workload.state, **options)

    @property
    def path(self):
        return self.pending.wait().path

    def start(self, step):
        # Its upload gets the pace that it has when saves are minutes apart, and not seconds.
        self.ckpt._rank.saver._spread = Spread(Schedule())
        self.pending = self.ckpt.save(step)

    def done(self):
        return self.pending.done() and self.pending.wait()

    def wait(self):
        self.pending.wait()

    def restore(self):
        self.ckpt.restore(self.path)

    def warm(self):
        """Wait until its buffers are ready."""
        for thread in self.ckpt._rank.session.keeper.pool._warmers:
            thread.join()

    def close(self):
        self.ckpt.close()


class Dcp(Contender):
    name = "DCP, defaults"

    def start(self, step):
        self.path = f"{self.url}/{step}"
        self.written = dcp.async_save(self.state, checkpoint_id=self.path)

    def restore(self):
        reader = None
        if self.bucket_folder:
            reader = FsspecReader(self.path)
        dcp.load(self.state, storage_reader=reader, checkpoint_id=self.path)


class TunedDcp(Dcp):
    """A pinned, shared, asynchronous stager; a writer process with 8 threads; cached plans and state dict."""

    name = "DCP, tuned"

    def __init__(self, workload, url):
        super().__init__(workload, url)
        self.stager = DefaultStager(StagingOptions(workload.on_gpu, True, True, workload.on_gpu))
        # Some releases close the inner stager after each save, which breaks the next.
        self.stager._state_dict_stager.close = lambda: None
        self.planner = dcp.DefaultSavePlanner(enable_plan_caching=True)

    def start(self, step):
        self.path = f"{self.url}/{step}"
        if self.bucket_folder:
            writer = FsspecWriter(self.path, thread_count=8)
        else:
            writer = dcp.FileSystemWriter(self.path, thread_count=8)
        pending = dcp.async_save(
            self.state,
            storage_writer=writer,
            planner=self.planner,
            async_checkpointer_type=AsyncCheckpointerType.PROCESS,
            async_stager=self.stager,
        )
        self.staged = pending.staging_completion
        self.written = pending.upload_completion

    def before_update(self):
        self.staged.result()

    def close(self):
        del self.stager._state_dict_stager.close
        self.stager.close()


class TorchCheckpointing(Contender):
    """Pinned, shared, asynchronous staging and a writer process. It never syncs, so `wait` does that for it."""

    name = "torch_checkpointing"

    def __init__(self, workload, url):
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        super().__init__(workload, url)
        self.manager = CheckpointManager.Config(
            storage_config=LocalFileSystemStorageConfig(use_direct_io=False)
        ).build()

    def start(self, step):
        self.path = f"{self.url}/{step}"
        self.written = self.manager.save(self.path, self.state)

    def before_update(self):
        with self.manager.lock():
            pass

    def wait(self):
        self.written.result()
        os.sync()

    def restore(self):
        with torch.no_grad():
            self.manager.load(self.path, into=self.state)

    def close(self):
        self.manager.close()
