"""A save holds one step's state or fails, whatever training does meanwhile."""

import pytest
import torch
from torch import nn

from ckpt_service import CheckpointError, Staging, list_checkpoints, load
from tests.support import zoo
from tests.support.local import Checkpointer
from tests.support.waiting import until
from tests.support.wide import TIGHT, Wide, saved_whole, switch
from tests.support.zoo import assert_same, build


@pytest.mark.sweep("cpu-ddp", "cpu-fsdp1-orig", "cpu-fsdp2")
@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp1-orig", "fsdp2", "fsdp2-offload"])
def test_changes_straight_after_save_returns_are_not_in_the_checkpoint(ranks, layout):
    def scenario(rank):
        job, ema = build(rank, layout, model=Wide), torch.ones(3 << 20, device=rank.device)
        job.train(1)
        job.loss(2).backward()
        state, expected = rank.use({**job.state, "counter": [1], "ema": ema}), job.whole()
        first = rank.ckpt.save(1)
        ema.zero_()
        state["counter"][0] = 2
        job.optimizer.param_groups[0]["lr"] = 0.5
        for buffer in job.model.buffers():
            buffer.add_(1)
        job.optimizer.step()
        second = rank.ckpt.save(2)
        expected_second = job.whole()
        job.train(3)
        return first.wait().path, expected, second.wait().path, expected_second

    first, expected, second, expected_second = ranks(2, scenario)[0]
    assert_same(saved_whole(first), expected)
    assert_same(saved_whole(second), expected_second)
    loaded = load(first)
    assert (loaded["counter"], loaded["optimizer"]["param_groups"][0]["lr"], loaded["ema"].min()) == ([1], 0.01, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_the_copy_waits_for_kernels_that_the_cpu_has_run_ahead_of(ranks):
    def scenario(rank):
        job = build(rank, "plain", model=Wide)
        job.train(1)
        rank.use(job.state)
        # Loading a kernel or pinning a buffer can wait for the device, so a first round does all that.
        for value in (0, 1):
            torch.cuda._sleep(1 << 30)
            job.model.ballast.detach().fill_(value)
            job.model.blocks[0].scale.fill_(value)
            pending = rank.ckpt.save(1)
            job.model.blocks[0].scale.fill_(2)
            job.optimizer.step()
            path = pending.wait().path
        return path

    loaded = load(ranks(1, scenario)[0])["model"]
    assert loaded["ballast"].unique().tolist() == loaded["blocks.0.scale"].unique().tolist() == [1]


def test_a_write_outside_the_optimizer_fails_the_save_unless_fenced(ranks, gate):
    def scenario(rank):
        state = {"later": None}
        with Checkpointer(gate.url, state, staging=TIGHT, storage_options=gate.options) as ckpt:
            for layout in ("ddp", "fsdp1", "fsdp1-orig", "fsdp2"):
                job = build(rank, layout, model=Wide)
                job.train(1)
                state.update(job.state)
                switch(gate.hold)
                pending = ckpt.save(1)
                with torch.no_grad():
                    for parameter in job.model.parameters():
                        parameter.clamp_(-0.1, 0.1)
                switch(gate.open)
                with pytest.raises(CheckpointError, match=r"model.\w+.* changed outside optimizer.step .* fence\(\)"):
                    pending.wait()

                expected, pending = job.whole(), ckpt.save(2)
                ckpt.fence()
                with torch.no_grad():
                    for parameter in job.model.parameters():
                        parameter.zero_()
                assert_same(saved_whole(pending.wait().path), expected)

    ranks(2, scenario)
    assert [info.step for info in list_checkpoints(gate.url)] == [2] * 4
    assert len(list((gate.folder / "run" / "checkpoints").iterdir())) == 4, "a failed save left its folder"


def test_forward_and_backward_overlap_the_copy_and_the_optimizer_waits_for_it(ranks, gate):
    def scenario(rank):
        job = build(rank, "fsdp2", model=Wide)
        with Checkpointer(gate.url, job.state, staging=TIGHT, storage_options=gate.options) as ckpt:
            job.train(1)
            expected = job.whole()
            switch(gate.hold)
            pending = ckpt.save(1)
            # The first buffer is being uploaded, and most of the shard has not been copied.
            until(gate.is_holding)
            job.loss(2).backward()
            with pytest.raises(CheckpointError, match="not committed after"):
                pending.wait(0.01)
            assert not pending.done()
            switch(gate.open)
            job.optimizer.step()
            assert_same(saved_whole(pending.wait().path), expected)
            assert pending.done()

    ranks(2, scenario)


def test_without_overlap_even_a_write_through_data_is_safe(ranks, tmp_path):
    def scenario(rank):
        job = build(rank, "plain", model=lambda: nn.Linear(2000, 2000))
        expected = zoo.whole(job.model)
        with Checkpointer(tmp_path, job.state, staging=Staging(overlap=False)) as ckpt:
            ckpt.save(1)
            job.model.weight.data.zero_()
        assert_same(load(tmp_path)["model"], expected)

    ranks(1, scenario)


@pytest.mark.parametrize("layout", ["plain", "fsdp2"])
def test_a_save_reads_the_live_tensors_after_they_have_moved(ranks, layout):
    def scenario(rank):
        job = build(rank, layout)
        rank.save({"model": job.model})
        job.model.to("cpu", torch.float64).to(rank.device, torch.float32)
        with torch.no_grad():
            for parameter in job.model.parameters():
                parameter.add_(1)
        loaded, expected = load(rank.save(rank.state))["model"], zoo.whole(job.model)
        assert_same({name: loaded[name] for name in expected}, expected)

    ranks(2, scenario)


def test_every_change_to_the_model_between_saves_is_seen(ranks):
    """Descriptions are remembered, and each of these must make the last one stale or pass through it."""

    def scenario(rank):
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)).to(rank.device)
        optimizer = torch.optim.Adam(model.parameters())

        def train():
            model(torch.randn(4, 3, device=rank.device)).sum().backward()
            optimizer.step()

        first, last = model[0].weight, model[2].weight
        changes = [
            train,
            train,
            lambda: setattr(first, "data", torch.randn_like(first)),
            lambda: setattr(first, "data", first.data.t()),
            lambda: setattr(model[1], "running_mean", torch.rand(5, device=rank.device)),
            lambda: model[1].register_buffer("added", torch.rand(2)),
            lambda: model[1].register_buffer("added", model[1].added, persistent=False),
            lambda: optimizer.state[first].update(exp_avg=torch.rand_like(first).half()),
            lambda: optimizer.state[first].update(step=7),
            lambda: optimizer.state[first].update(step=8),
            lambda: optimizer.state.pop(first),
            lambda: optimizer.param_groups[0].update(lr=0.5),
            lambda: (setattr(model[0], "weight", last), setattr(model[2], "weight", first)),
        ]
        for change in changes:
            change()
            loaded, expected = load(rank.save({"model": model, "optimizer": optimizer})), optimizer.state_dict()
            assert_same(loaded["model"], model.state_dict())
            assert loaded["optimizer"]["param_groups"][0]["lr"] == expected["param_groups"][0]["lr"]
            assert loaded["optimizer"]["state"].keys() == expected["state"].keys()
            for number, state in expected["state"].items():
                assert_same(loaded["optimizer"]["state"][number], state)
        assert loaded["optimizer"]["param_groups"][0]["param_names"][0] == "2.weight"

    ranks(1, scenario)
