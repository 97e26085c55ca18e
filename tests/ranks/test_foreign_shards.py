"""Checkpoints whose ranks have written files of their own restore on any number of ranks, or say why they cannot."""

import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType
from torch.optim.lr_scheduler import ExponentialLR

from ckpt_service import CheckpointError, Source, load
from tests.support import originals, zoo
from tests.support.originals import STEPS, check_restore, outcome
from tests.support.zoo import assert_same


def trained(rank, layout):
    job = zoo.build(rank, layout, model=originals.Net)
    job.train(*STEPS)
    return job


def save_like_verl(rank, folder, layout):
    """The calls of its FSDPCheckpointManager."""
    job, ending = trained(rank, layout), f"world_size_{rank.size}_rank_{rank.number}.pt"
    scheduler = ExponentialLR(job.optimizer, 1.0)
    scheduler.last_epoch = 2
    if layout.startswith("fsdp1"):
        FullyShardedDataParallel.set_state_dict_type(job.model, StateDictType.SHARDED_STATE_DICT)
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(job.model.state_dict(), folder / f"model_{ending}")
    torch.save(job.optimizer.state_dict(), folder / f"optim_{ending}")
    extras = {"lr_scheduler": scheduler.state_dict(), "rng": {"cpu": torch.get_rng_state(), "numpy": 0, "random": 0}}
    torch.save(extras, folder / f"extra_state_{ending}")
    (folder / "fsdp_config.json").write_text("{}")
    return None if layout.startswith("fsdp1") else outcome(job)


@pytest.mark.parametrize(("size", "layout"), [(3, "fsdp2"), (4, "fsdp2-tp"), (4, "fsdp2-hsdp")])
def test_verls_files_restore_on_another_world_size(cpu_ranks, tmp_path, size, layout):
    expected = cpu_ranks(size, save_like_verl, tmp_path / "global_step_2/actor", layout)[0]
    for source in (tmp_path / "global_step_2", Source(tmp_path / "global_step_2/actor", trust_pickle=True)):
        assert cpu_ranks(2, check_restore, "fsdp2", source, expected)[0].step == 2
    assert load(tmp_path / "global_step_2", only=["scheduler"])["scheduler"]["last_epoch"] == 2


def test_one_ranks_file_a_missing_one_and_those_of_fsdp1_are_refused_by_name(cpu_ranks, tmp_path):
    cpu_ranks(3, save_like_verl, tmp_path / "fsdp2", "fsdp2")
    cpu_ranks(2, save_like_verl, tmp_path / "fsdp1", "fsdp1")
    (tmp_path / "short").mkdir()
    for number in range(2):
        shutil.copy(tmp_path / f"fsdp2/model_world_size_3_rank_{number}.pt", tmp_path / f"short/rank{number}.pt")
    (tmp_path / "fsdp2/optim_world_size_3_rank_2.pt").unlink()
    causes = {"fsdp2/model_world_size_3_rank_0.pt": "only one rank's shards", "fsdp2": "lacks that file of rank 2"}
    for path, cause in (causes | {"short": "the last ranks' files are missing", "fsdp1": "Those of FSDP1"}).items():
        with pytest.raises(CheckpointError, match=cause):
            load(tmp_path / path)


def test_dcp_in_safetensors(cpu_ranks, tmp_path):
    def save(rank):
        job = trained(rank, "fsdp2")
        model, optimizer = get_state_dict(job.model, job.optimizer)
        model = {name: tensor.clone() for name, tensor in model.items()}  # safetensors refuses a tie
        writer = dcp.FileSystemWriter(tmp_path / "dcp", serialization_format=SerializationFormat.SAFETENSORS)
        dcp.save({"model": model, "optimizer": optimizer, "step": 2}, storage_writer=writer)
        dcp.save(model, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path / "hf"), save_distributed=True))
        return outcome(job)

    expected = cpu_ranks(3, save)[0]
    assert cpu_ranks(2, check_restore, "fsdp2", tmp_path / "dcp", expected)[0].step == 2
    weights = {name: tensor for name, tensor in expected["whole"].items() if "/" not in name}
    assert_same(load(tmp_path / "hf")["model"], weights | {"head.weight": weights["embed.weight"]})
    first, second, _ = sorted((tmp_path / "hf").iterdir())
    second.unlink()
    for path, cause in ((first, "only one rank's shards"), (tmp_path / "hf", "a file is missing")):
        with pytest.raises(CheckpointError, match=cause):
            load(path)


@pytest.mark.parametrize(("kind", "use_dcp"), [("FULL", True), ("SHARDED", True), ("SHARDED", False)])
def test_the_folders_that_trainer_and_accelerate_write_under_fsdp(cpu_ranks, tmp_path, kind, use_dcp):
    def save(rank):
        from accelerate import FullyShardedDataParallelPlugin, PartialState
        from accelerate.utils import save_fsdp_model, save_fsdp_optimizer

        job, plugin = trained(rank, "fsdp2"), FullyShardedDataParallelPlugin(2, state_dict_type=f"{kind}_STATE_DICT")
        PartialState(cpu=True)
        accelerator = SimpleNamespace(num_processes=rank.size, process_index=rank.number)
        save_fsdp_model(plugin, accelerator, job.model, tmp_path, use_dcp=use_dcp)
        save_fsdp_optimizer(plugin, accelerator, job.optimizer, job.model, tmp_path, use_dcp=use_dcp)
        return outcome(job)

    expected = cpu_ranks(2, save)[0]
    (tmp_path / "trainer_state.json").write_text('{"global_step": 2}')
    assert cpu_ranks(3, check_restore, "fsdp2", tmp_path, expected)[0].step == 2
