"""The checkpointers under test, behind one interface. Each keeps its checksums and defaults unless it says so."""

import shutil

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from ckpt_service import Checkpointer


class Ours:
    name = "ckpt-service"

    def __init__(self, workload, url, server_folder):
        self.server_folder = server_folder
        self.ckpt = Checkpointer(url, {"model": workload.model, "optimizer": workload.optimizer})

    def start(self, step):
        self.pending = self.ckpt.save(step)

    def before_update(self):
        """The optimizer's hook does the waiting."""

    def done(self):
        return self.pending.done() and self.pending.wait()

    def restore(self):
        self.ckpt.restore(self.pending.wait().path)

    def delete(self):
        # MinIO would keep deleted objects for minutes, and they may be in RAM.
        shutil.rmtree(self.server_folder / self.pending.wait().path.removeprefix("s3://"))

    def close(self):
        self.ckpt.close()


class TunedDcp:
    """A pinned, shared, asynchronous stager; a writer process with 8 threads; cached plans and state dict."""

    name = "DCP, tuned"

    def __init__(self, workload, url):
        self.url = url
        model, optimizer = get_state_dict(workload.model, workload.optimizer)
        self.state = {"model": model, "optimizer": optimizer}
        on_gpu = torch.cuda.is_available()
        self.stager = DefaultStager(StagingOptions(on_gpu, True, True, on_gpu))
        # Some releases close the inner stager after each save, which breaks the next.
        self.stager._state_dict_stager.close = lambda: None
        self.planner = dcp.DefaultSavePlanner(enable_plan_caching=True)

    def start(self, step):
        self.path = f"{self.url}/{step}"
        self.pending = dcp.async_save(
            self.state,
            storage_writer=dcp.FileSystemWriter(self.path, thread_count=8),
            planner=self.planner,
            async_checkpointer_type=AsyncCheckpointerType.PROCESS,
            async_stager=self.stager,
        )

    def before_update(self):
        self.pending.staging_completion.result()

    def done(self):
        return self.pending.upload_completion.done() and [self.pending.upload_completion.result()]

    def restore(self):
        dcp.load(self.state, checkpoint_id=self.path)

    def delete(self):
        shutil.rmtree(self.path)

    def close(self):
        self.stager.close()
