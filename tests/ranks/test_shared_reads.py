"""Replicas that restore from S3 read it once between them. A proxy counts the bytes."""

import uuid

import pytest
import s3fs
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from ckpt_service import Source
from tests.support import zoo
from tests.support.local import Checkpointer
from tests.support.stores import proxy, s3


class Large(zoo.Net):
    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.randn(1501, 1000))
        self.second = nn.Parameter(torch.randn(1_000_003))

    def forward(self, words):
        return super().forward(words) * (1 + self.first.mean() + self.second.mean())


class Bucket:
    def __init__(self, server, endpoint):
        self.url, self.options = f"s3://{s3.BUCKET}/{uuid.uuid4().hex}", server.options | {"endpoint_url": endpoint}
        self.files, self.served = s3fs.S3FileSystem(**server.options, skip_instance_cache=True), []

    def count(self, exchange):
        status, headers, body = exchange.forward()
        self.served.append(len(body))
        exchange.reply(status, headers, body)

    def source(self, name, **options):
        return Source(f"{self.url}/{name}", storage_options=self.options, **options)

    def times_read(self):
        self.files.invalidate_cache()
        return sum(self.served) / self.files.du(self.url)


@pytest.fixture
def bucket(s3_server):
    with proxy.serve(s3_server.port) as front:
        bucket = Bucket(s3_server, front.endpoint)
        front.inject(bucket.count, "GET")
        yield bucket


def restored(rank, layout, source):
    job = zoo.build(rank, layout, seed=5, model=Large)
    rank.restore(job.state, source)
    return job.whole()


@pytest.mark.sweep("cpu-ddp-ddp-2", "cpu-fsdp2-fsdp2-hsdp-4")
@pytest.mark.parametrize(
    ("saved_as", "layout", "size"),
    [("ddp", "ddp", 2), ("fsdp1", "ddp", 3), ("fsdp2-tp", "ddp", 2), ("fsdp2", "fsdp2-hsdp", 4)],
)
def test_replicas_read_a_checkpoint_once(ranks, bucket, saved_as, layout, size):
    def save(rank):
        job = zoo.build(rank, saved_as, model=Large)
        job.train(1)
        return rank.save(job.state), job.whole()

    path, expected = ranks(2, save)[0]
    bucket.files.put(path, f"{bucket.url}/copy", recursive=True)
    for whole in ranks(size, restored, layout, bucket.source("copy")):
        zoo.assert_same(whole, expected)
    assert 0.99 < bucket.times_read() < 1.1


@pytest.mark.sweep("dtype0-1-model.pt", "dtype1-2-model.safetensors", "dtype0-1-dcp")
@pytest.mark.parametrize("form", ["model.safetensors", "model.pt", "dcp"])
@pytest.mark.parametrize(("dtype", "passes"), [(torch.float32, 1), (torch.float64, 2)])
def test_replicas_read_another_tools_file_as_often_as_one_rank_does(cpu_ranks, bucket, tmp_path, form, dtype, passes):
    """A cast that could overflow is tried before anything is written."""
    model = Large()
    weights = {name: tensor.to(dtype, copy=True) for name, tensor in model.state_dict().items()}
    if form == "dcp":
        dcp.save({"model": weights}, checkpoint_id=tmp_path / form, no_dist=True)
    else:
        (torch.save if form == "model.pt" else safetensors.torch.save_file)(weights, tmp_path / form)
    bucket.files.put(str(tmp_path / form), f"{bucket.url}/{form}", recursive=True)
    for whole in cpu_ranks(3, restored, "ddp", bucket.source(form, only=["model"])):
        zoo.assert_same(whole, zoo.whole(model))
    assert 0.99 < bucket.times_read() / passes < 1.2


def test_replicas_read_a_base_once_and_go_on_inheriting_from_it(cpu_ranks, bucket):
    url, options = bucket.url, {"incremental": True, "storage_options": bucket.options}

    def scenario(_, seed, saves):
        torch.manual_seed(seed)
        state = {"frozen": Large().requires_grad_(False), "count": torch.zeros(3)}
        with Checkpointer(url, state, **options) as ckpt:
            step = ckpt.restore().step
            infos = [ckpt.save(step + 1 + more).wait() for more in range(saves)]
        return step, [bool(info.base) for info in infos], zoo.whole(state["frozen"])

    _, inherits, expected = cpu_ranks(3, scenario, 0, 2)[0]
    assert inherits == [False, True]
    bucket.served.clear()
    for step, _, whole in cpu_ranks(3, scenario, 1, 0):
        assert step == 2
        zoo.assert_same(whole, expected)
    assert 0.9 < bucket.times_read() < 1.1
    assert [inherits for _, inherits, _ in cpu_ranks(3, scenario, 1, 1)] == [[True]] * 3


def test_damage_that_one_replica_reads_sends_all_to_the_checkpoint_before(cpu_ranks, bucket):
    url, options = bucket.url, bucket.options

    def save(_):
        with Checkpointer(url, state := {"weights": torch.zeros(6_000_000)}, storage_options=options) as ckpt:
            for step in (1, 2):
                state["weights"].fill_(step)
                path = ckpt.save(step).wait().path
        return path

    def resume(_):
        with Checkpointer(url, state := {"weights": torch.zeros(6_000_000)}, storage_options=options) as ckpt:
            return ckpt.restore().step, state["weights"].unique().tolist()

    name = bucket.files.glob(f"{cpu_ranks(3, save)[0]}/*.data")[-1]
    bucket.files.pipe_file(name, bucket.files.cat_file(name)[:-1] + b"?")
    assert cpu_ranks(3, resume) == [(1, [1])] * 3
