"""`import` and `export`, checked with stock PyTorch, safetensors and transformers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import s3fs
import torch
from safetensors.torch import load_file, save_file

from ckpt_service import list_checkpoints, load
from tests.support import originals, zoo
from tests.support.offline import command
from tests.support.originals import NEXT_STEPS, STEPS, check_restore, outcome, plain_job
from tests.support.zoo import assert_same

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_an_imported_checkpoint_is_an_ordinary_one(cpu_ranks, tmp_path):
    command("import", tmp_path, FIXTURES / "zero3")
    assert [(info.step, info.world_size) for info in list_checkpoints(tmp_path)] == [(2, 1)]
    assert cpu_ranks(2, check_restore, "fsdp1", tmp_path, torch.load(FIXTURES / "zero3/expected.pt"))[0].step == 2
    assert "already has checkpoints" in command("import", tmp_path, FIXTURES / "zero3", status=1)


def test_with_no_model_to_ask_import_pairs_only_what_the_shapes_settle(cpu_ranks, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))
    optimizer = zoo.adamw(model.parameters())
    model(torch.randn(4, 3)).square().sum().backward()
    optimizer.step()
    torch.save({"state_dict": model.state_dict(), "opt": optimizer.state_dict()}, tmp_path / "a.pt")
    command("import", tmp_path / "first", tmp_path / "a.pt")
    (group,) = load(tmp_path / "first")["optimizer"]["param_groups"]
    assert group["param_names"] == [name for name, _ in model.named_parameters()]

    # This model has buffers of the same shape as the parameters beside them.
    source, expected = FIXTURES / "lightning/last.ckpt", torch.load(FIXTURES / "lightning/expected.pt")
    assert "--param-names FILE" in command("import", tmp_path / "second", source, status=1)
    (tmp_path / "names").write_text(json.dumps([name for name, _ in originals.Net().named_parameters()]))
    command("import", tmp_path / "second", source, "--param-names", tmp_path / "names")
    cpu_ranks(2, check_restore, "fsdp2", tmp_path / "second", expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_import_takes_the_names_that_a_format_lacks(cpu_ranks, tmp_path, encoding):
    job = plain_job()
    job.train(*STEPS)
    save_file(
        {name: t for name, t in job.model.state_dict().items() if "head" not in name}, tmp_path / "model.safetensors"
    )
    torch.save(job.optimizer.state_dict(), tmp_path / "optimizer.pt")
    assert "--param-names FILE" in command("import", tmp_path / "run", tmp_path, status=1)
    assert not (tmp_path / "run").exists()
    (tmp_path / "names").write_text(
        "\n".join(name for name, _ in job.model.named_parameters()), encoding, newline="\r\n"
    )
    command("import", tmp_path / "run", tmp_path, "--param-names", tmp_path / "names", "--start-step=9")
    assert cpu_ranks(2, check_restore, "fsdp2", tmp_path / "run", outcome(job))[0].step == 9


@pytest.fixture
def trained(cpu_ranks):
    def save(rank):
        job = zoo.build(rank, "fsdp1", model=originals.Net)
        job.train(*STEPS)
        return rank.save(job.state, step=2), outcome(job)

    return cpu_ranks(2, save)[0]


def test_stock_pytorch_resumes_from_the_torch_export(trained, tmp_path):
    path, expected = trained
    command("export", path, tmp_path / "out.pt")
    loaded, job = torch.load(tmp_path / "out.pt", weights_only=True), plain_job()
    job.model.load_state_dict(loaded["model"])
    job.optimizer.load_state_dict(loaded["optimizer"])
    assert_same(job.whole(), expected["whole"])
    assert (loaded["step"], job.train(*NEXT_STEPS)) == (2, pytest.approx(expected["losses"], rel=1e-5))
    assert "already exists" in command("export", path, tmp_path / "out.pt", status=1)


def test_safetensors_are_sharded_with_an_index_and_cast(trained, url, s3_server, tmp_path):
    path, expected = trained
    command("export", path, url, "--dtype=bfloat16", "--max-shard-size=400B")
    assert "already has a model" in command("export", path, url, status=1)
    if url.startswith("s3://"):
        s3fs.S3FileSystem(**s3_server.options, skip_instance_cache=True).get(
            f"{url}/", f"{tmp_path}/run/", recursive=True
        )
    index = json.loads((tmp_path / "run/model.safetensors.index.json").read_text())
    shards = {name: load_file(tmp_path / "run" / name) for name in index["weight_map"].values()}
    found = {name: shards[shard][name] for name, shard in index["weight_map"].items()}
    assert_same(found, {name: tensor.bfloat16() for name, tensor in expected["whole"].items() if "/" not in name})
    assert len(shards) > 2
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in found.values())


def test_tensors_larger_than_a_buffer_stream_through_with_no_ray(tmp_path):
    tensors = {
        "odd": torch.arange(3, dtype=torch.int8),
        "large": torch.randn(4100, 4200),
        "last": torch.randn(7).double(),
    }
    torch.save(tensors, tmp_path / "a.pt")
    code = f"""
import sys
from ckpt_service.cli.main import main
main(["import", "{tmp_path}/run", "{tmp_path}/a.pt"], standalone_mode=False)
main(["export", "{tmp_path}/run", "{tmp_path}/out"], standalone_mode=False)
assert "ray" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert_same(load(tmp_path / "run")["model"], tensors)
    assert_same(load_file(tmp_path / "out/model.safetensors"), tensors)
