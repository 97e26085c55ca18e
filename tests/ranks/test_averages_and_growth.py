"""An average of checkpoints of any layouts, and a model of other sizes, restore into any layout."""

import functools

import pytest
import torch
from torch import nn

from ckpt_service import Source, list_checkpoints, load
from ckpt_service.interop.averaging import mean as means
from tests.support import zoo
from tests.support.local import Checkpointer
from tests.support.zoo import assert_same, build

LAYOUTS = [(1, "plain"), (2, "ddp"), (2, "fsdp1"), (3, "fsdp1-orig"), (3, "fsdp2"), (4, "fsdp2-hsdp"), (4, "fsdp2-tp")]


def go_on(rank, layout, url, kind):
    job = build(rank, layout)
    with Checkpointer(url, job.state) as ckpt:
        step = ckpt.restore().step + 1
        job.train(step)
        ckpt.save(step, kind=kind).wait()
    return job.whole()


def restore_average(rank, layout, url):
    job = build(rank, layout, seed=7)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(means, "BATCH_ELEMENTS", 11)
        restored = rank.restore(job.state, Source(url, average=3))
    assert (restored.step, restored.notes[0]) == (3, "the weights of model are the average of steps 1, 2, 3")
    return job.whole()


def test_an_average_of_three_layouts_restores_into_each(ranks, tmp_path):
    url = str(tmp_path)
    saves = (4, "fsdp2-tp", "sharded"), (2, "fsdp1", "local"), (3, "fsdp2", "sharded")
    expected = zoo.averaged([ranks(size, go_on, layout, url, kind)[0] for size, layout, kind in saves])
    assert [info.world_size for info in list_checkpoints(url)] == [4, 2, 3]
    assert_same(zoo.from_load(load(url, average=3)), expected)
    for size, layout in LAYOUTS:
        for found in ranks(size, restore_average, layout, url):
            assert_same(found, expected)


def save_and_average_replicas(rank, url):
    torch.manual_seed(0)
    model = nn.Linear(1500, 1500).to(rank.device)
    model.register_buffer("own", torch.zeros(300_000, device=rank.device))
    weights = []
    with Checkpointer(url, {"model": model}) as ckpt:
        for step in (1, 2):
            model.weight.data.mul_(3)
            model.own.fill_(step + 10 * rank.number)
            weights.append(model.weight.detach().clone())
            ckpt.save(step).wait()
        ckpt.restore(Source(url, average=2))
    assert model.weight.equal(sum(weights) / 2)
    assert model.own.eq(1.5 + 10 * rank.number).all()


def test_replicas_share_an_average_from_s3_but_for_their_own_buffers(ranks, s3_server, s3_url):
    def with_credentials(rank, env):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in env.items():
                patch.setenv(name, value)
            save_and_average_replicas(rank, s3_url)

    ranks(2, with_credentials, s3_server.env)


def train_and_save(rank, layout):
    job = build(rank, layout)
    job.train(1, 2)
    return rank.save(job.state), job.whole()


def grow(rank, layout, sources):
    """Into an optimizer that has moments of its own, none of which may stay."""
    for words, hidden in ((zoo.WORDS + 8, zoo.HIDDEN + 4), (zoo.WORDS, zoo.HIDDEN - 4)):
        job = build(rank, layout, seed=7, model=functools.partial(zoo.Net, words, hidden))
        for path, saved in sources:
            job.train(3)
            expected = zoo.resized(saved, job.whole())
            rank.restore(job.state, Source(path, resize=True))
            assert_same(job.whole(), expected)
        assert torch.tensor(job.train(4, 5)).isfinite().all()


@pytest.mark.parametrize(("size", "layout"), LAYOUTS)
def test_tied_rows_and_columns_grow_and_shrink_on_any_layout(ranks, size, layout):
    sources = [ranks(count, train_and_save, saving)[0] for count, saving in ((2, "fsdp1"), (4, "fsdp2-tp"))]
    ranks(size, grow, layout, sources)
