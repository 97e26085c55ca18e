"""Any layout restores into any other, on any number of ranks, bit for bit."""

from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from ckpt_service import list_checkpoints, load
from tests.support import zoo
from tests.support.local import Checkpointer
from tests.support.offline import command
from tests.support.zoo import assert_same, build

LAYOUTS = [
    (1, "plain"),
    (2, "plain"),
    (2, "ddp"),
    (1, "fsdp1"),
    (2, "fsdp1"),
    (3, "fsdp1-orig"),
    (3, "fsdp1-gradop"),
    (2, "fsdp1-gradop-orig"),
    (2, "fsdp1-noshard"),
    (2, "fsdp1-noshard-orig"),
    (4, "fsdp1-hybrid"),
    (4, "fsdp1-zero2-orig"),
    (2, "fsdp1-bf16"),
    (3, "fsdp1-bf16-orig"),
    (2, "fsdp1-ignored"),
    (2, "fsdp1-ignored-orig"),
    (1, "fsdp2"),
    (3, "fsdp2"),
    (2, "fsdp2-mixed"),
    (2, "fsdp2-offload"),
    (4, "fsdp2-hsdp"),
    (4, "fsdp2-tp"),
]
# FSDP1 pins what it offloads, which takes a GPU.
GPU_LAYOUTS = [(2, "fsdp1-offload"), (2, "fsdp1-offload-orig")]


def on_each_layout(*more):
    cases = [("cpu", *case) for case in (*LAYOUTS, *more)]
    cases += [pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in (*LAYOUTS, *GPU_LAYOUTS, *more)]
    return pytest.mark.parametrize(("device", "size", "layout"), cases)


def train_and_save(rank, layout, kind):
    job = build(rank, layout)
    job.train(1, 2)
    return rank.save(job.state, kind), job.whole()


def restore_each(rank, layout, sources):
    """Into a fresh optimizer at first, and from then on into one that has state and gradients."""
    job = build(rank, layout, seed=7)
    for path, expected in sources:
        rank.restore(job.state, path)
        assert_same(job.whole(), expected)
        job.train(3)


@pytest.fixture(scope="module")
def saved():
    return {}


@pytest.fixture
def sources(saved, ranks, device):
    """A checkpoint of each kind from every layout, with what stock PyTorch gathered at the time."""
    if device not in saved:
        kinds, layouts = ("sharded", "local"), LAYOUTS + GPU_LAYOUTS * (device == "cuda")
        saved[device] = [ranks(size, train_and_save, layout, kind)[0] for size, layout in layouts for kind in kinds]
    return saved[device]


@pytest.mark.slow
@pytest.mark.sweep("cpu-1-plain", "cpu-3-fsdp1-orig", "cpu-4-fsdp2-tp")
@on_each_layout((3, "fsdp2-meta"))
def test_every_layout_restores_from_every_other(ranks, sources, size, layout):
    # Sources come in pairs, one of each kind. Every pair of layouts is tried, with the kinds by turns.
    turn = size + len(layout)
    ranks(size, restore_each, layout, [sources[at + (at // 2 + turn) % 2] for at in range(0, len(sources), 2)])


@pytest.mark.slow
def test_load_gives_what_an_unwrapped_model_and_optimizer_accept(sources):
    for path, expected in sources:
        loaded = load(path)
        assert_same(zoo.from_load(loaded), expected)
        assert loaded["model"]["head.weight"] is loaded["model"]["embed.weight"]
        assert loaded["optimizer"]["param_groups"][0]["param_names"] == [n for n, _ in zoo.Net().named_parameters()]


@pytest.mark.slow
@pytest.mark.sweep("cpu-2-ddp-sharded", "cpu-2-fsdp1-local", "cpu-3-fsdp2-sharded", "cpu-4-fsdp2-hsdp-local")
@pytest.mark.parametrize("kind", ["sharded", "local"])
@on_each_layout()
def test_resuming_on_the_same_layout_gives_the_same_losses(ranks, size, layout, kind):
    def scenario(rank):
        unbroken = build(rank, layout)
        unbroken.train(1, 2)
        path = rank.save(unbroken.state, kind)
        losses = unbroken.train(3, 4, 5)
        resumed = build(rank, layout, seed=7)
        rank.restore(resumed.state, path)
        assert resumed.train(3, 4, 5) == losses
        assert_same(resumed.whole(), unbroken.whole())

    ranks(size, scenario)


@pytest.mark.sweep("cpu-folder-local", "cpu-s3-sharded")
@pytest.mark.parametrize("kind", ["sharded", "local"])
def test_a_run_goes_on_through_other_sizes_and_layouts(ranks, url, kind, s3_server):
    def leg(rank, layout, first, expected):
        job = build(rank, layout, seed=first)
        with Checkpointer(url, job.state, storage_options=s3_server.options) as ckpt:
            assert ckpt.restore().step == first
            if expected:
                assert_same(job.whole(), expected)
            job.train(first + 1, first + 2)
            ckpt.save(first + 2, kind=kind)
        return job.whole()

    whole = None
    for number, (size, layout) in enumerate([(2, "fsdp1"), (3, "fsdp2"), (1, "plain")]):
        whole = ranks(size, leg, layout, 2 * number, whole)[0]
    listed = [(info.step, info.world_size, info.kind) for info in list_checkpoints(url)]
    assert listed == [(2, 2, kind), (4, 3, kind), (6, 1, kind)]
    assert_same(zoo.from_load(load(url)), whole)


@pytest.mark.parametrize(("size", "layout"), [(2, "ddp"), (4, "fsdp2-hsdp"), (4, "fsdp1-hybrid"), (4, "fsdp2-tp")])
def test_replicas_share_the_writing_and_store_each_element_once(ranks, size, layout):
    def scenario(rank):
        job = build(rank, layout)
        job.train(1)
        rank.use(job.state)
        return rank.ckpt.save(1).wait(), job.whole()

    info, whole = ranks(size, scenario)[0]
    assert info.nbytes == sum(tensor.nbytes for tensor in whole.values())
    written = [file.stat().st_size for file in Path(info.path).glob("*.data")]
    assert len(written) == size
    assert max(written) < 1.5 * info.nbytes / size


def test_uneven_fsdp_over_tp_keeps_the_order_of_elements(ranks):
    """13 rows, split by TP and then by FSDP. The reference is the model before it was wrapped."""

    def scenario(rank):
        def make(seed):
            torch.manual_seed(seed)
            model = torch.nn.Sequential(torch.nn.Linear(5, 13), torch.nn.Linear(13, 3)).to(rank.device)
            reference = zoo.whole(model)
            mesh = rank.mesh(2, 2, names=("dp", "tp"))
            parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
            return fully_shard(model, mesh=mesh["dp"]), reference

        (model, reference), (other, _) = make(0), make(1)
        path = rank.save({"model": model})
        rank.restore({"model": other}, path)
        for restored, original in zip(other.parameters(), model.parameters(), strict=True):
            assert torch.equal(restored.to_local(), original.to_local())
        return path, reference

    def on_one_rank(rank, path):
        model = torch.nn.Sequential(torch.nn.Linear(5, 13), torch.nn.Linear(13, 3)).to(rank.device)
        rank.restore({"model": model}, path)
        return zoo.whole(model)

    path, reference = ranks(4, scenario)[0]
    assert_same(ranks(1, on_one_rank, path)[0], reference)


@pytest.mark.parametrize(("layout", "kind"), [("fsdp2", "sharded"), ("fsdp1-orig", "local"), ("ddp", "sharded")])
def test_an_incremental_checkpoint_reshards_and_exports_and_its_job_resumes_on_the_same_base(
    ranks, tmp_path, layout, kind
):
    def mostly_frozen():
        model = zoo.Net().requires_grad_(False)
        model.blocks[0].up.bias.requires_grad = model.gain.requires_grad = True
        return model

    def save(rank, steps):
        job = zoo.build(rank, layout, model=mostly_frozen)
        with Checkpointer(tmp_path / "run", job.state, incremental=True) as ckpt:
            ckpt.restore()
            for step in steps:
                job.train(step)
                ckpt.save(step, kind=kind).wait()
        return job.whole()

    def restore(rank):
        job = zoo.build(rank, "fsdp2", seed=1, model=mostly_frozen)
        rank.restore(job.state, tmp_path / "run")
        return job.whole()

    ranks(2, save, (1, 2))
    expected = ranks(2, save, (3,))[0]
    base, *others = list_checkpoints(tmp_path / "run")
    assert [(info.base, info.nbytes < base.nbytes / 5) for info in others] == [(base.path, True)] * 2
    for found in ranks(3, restore):
        zoo.assert_same(found, expected)
    command("export", tmp_path / "run", tmp_path / "out", "--format", "safetensors")
    exported = load(tmp_path / "out")["model"]
    zoo.assert_same(
        {name: exported[name] for name in exported if name in expected},
        {name: expected[name] for name in expected if "/" not in name},
    )
