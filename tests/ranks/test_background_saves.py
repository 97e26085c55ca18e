"""A save holds one step's state or fails, whatever training does meanwhile."""

import ctypes
import functools
import gc
import logging
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

from ckpt_service import CheckpointError, Schedule, Staging, list_checkpoints, load
from ckpt_service.memory.arena import Arena
from ckpt_service.transfer.host.pool import Pool
from tests.support import zoo
from tests.support.local import Checkpointer
from tests.support.stores.gated import Gate
from tests.support.waiting import until
from tests.support.zoo import assert_same, build

# Two small buffers, so that a held upload keeps the late copy in flight.
TIGHT = Staging(host_bytes=256 << 10)


class Wide(zoo.Net):
    def __init__(self):
        super().__init__()
        self.ballast = nn.Parameter(torch.randn(300_000))

    def forward(self, words):
        return super().forward(words) + self.ballast.square().mean() * torch.arange(zoo.WORDS, device=words.device)


def saved_whole(path):
    model = Wide()
    optimizer, loaded = zoo.adamw(model.parameters()), load(path, only=["model", "optimizer"])
    model.load_state_dict(loaded["model"])
    optimizer.load_state_dict(loaded["optimizer"])
    return zoo.whole(model, optimizer)


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path)
    yield gate
    gate.open()


def switch(action):
    """Change the gate when all ranks have got this far."""
    dist.barrier()
    action()
    dist.barrier()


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


def test_a_hundred_more_saves_take_no_more_memory(ranks):
    """The keeper and the coordinator are in the rank's process, so this measures all three.

    It writes to the shards itself. In torch 2.11, each step of AdamW on DTensors adds to a cache of torch's for good.
    """

    def scenario(rank):
        def memory():
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)
            return (
                psutil.Process().memory_info().rss,
                torch.cuda.memory_allocated() if rank.device.type == "cuda" else 0,
            )

        job = build(rank, "fsdp2", model=Wide)
        rank.use(job.state)
        job.train(1)
        job.optimizer.zero_grad()
        for step in range(1, 131):
            for parameter in job.model.parameters():
                parameter.detach().to_local().add_(1)
            job.optimizer.step()
            info = rank.ckpt.save(step).wait()
            if step == 30:
                before = memory()
        after = memory()
        assert after[0] - before[0] < info.nbytes, "that is a hundredth of the state for each save"
        assert after[1] == before[1]
        assert_same(saved_whole(info.path), job.whole())

    ranks(1, scenario)


def test_an_upload_may_outlast_the_process_groups_timeout_but_a_stall_may_not(ranks, gate):
    def scenario(rank):
        def connect(staging):
            ckpt = Checkpointer(gate.url, job.state, process_group=group, staging=staging, storage_options=gate.options)
            group.set_timeout(timedelta(seconds=2))
            return ckpt

        group = dist.new_group(backend="gloo")  # apart from training's, whose collectives need not be so quick
        job = build(rank, "fsdp2", model=Wide)
        with connect(TIGHT) as ckpt:
            job.train(1)
            switch(gate.hold)
            pending = ckpt.save(1)
            job.train(2)
            switch(gate.open)
            with pytest.raises(CheckpointError, match=r"held training up for 1.8 s"):
                pending.wait()
        group.set_timeout(timedelta(seconds=90))
        with connect(None) as ckpt:
            switch(gate.hold)
            expected, pending = job.whole(), ckpt.save(2)
            job.train(3, 4)
            with pytest.raises(CheckpointError, match="not committed after"):
                pending.wait(2.5)
            switch(gate.open)
            assert_same(saved_whole(pending.wait().path), expected)
        dist.destroy_process_group(group)

    ranks(2, scenario)


def test_ranks_that_disagree_get_an_error_that_names_them_and_can_go_on(ranks, tmp_path):
    def scenario(rank):
        with Checkpointer(tmp_path, {"epoch": 1}, join_timeout_s=3) as ckpt:
            with pytest.raises(CheckpointError, match=r"out of step: rank \d called save\([56].* rank \d called save"):
                ckpt.save(5 + rank.number).wait()
            if rank.number == 0:
                with pytest.raises(CheckpointError, match=r"rank 1 did not join save\(7.* within 3 s"):
                    ckpt.save(7).wait()
            dist.barrier()
            assert ckpt.save(8).wait().step == 8
            if rank.number == 0:
                with pytest.raises(CheckpointError, match="rank 1 closed its Checkpointer without joining"):
                    ckpt.save(9).wait()

    ranks(2, scenario)
    assert [info.step for info in list_checkpoints(tmp_path)] == [8]


def test_a_schedule_saves_on_crossing_each_multiple(cpu_ranks, tmp_path):
    def scenario(rank):
        state = {"step": 0}
        with Checkpointer(tmp_path, state, schedule=Schedule(every_steps=4, kind="local")) as ckpt:
            for step in (1, 2, 3, 4, 5, 7, 9, 10, 12, 13):
                state["step"] = step
                assert ckpt.step(step, {"loss": torch.tensor(1 / step), "count": step}) == step
                if step in (4, 9):
                    until(lambda step=step: step in [info.step for info in list_checkpoints(tmp_path)])

    cpu_ranks(2, scenario)
    found = [
        (info.step, info.kind, info.metrics["count"], load(info.path)["step"]) for info in list_checkpoints(tmp_path)
    ]
    assert found == [(step, "local", step, step) for step in (4, 9, 12)]


def test_scheduled_saves_are_deferred_alike_while_storage_is_slow(cpu_ranks, gate):
    def scenario(rank):
        state = {"step": 0}

        def step():
            state["step"] += 1
            time.sleep(0.02 * rank.number)
            ckpt.step(state["step"])

        def is_committed():
            step()
            dist.broadcast(count := torch.tensor(len(list_checkpoints(gate.url))), 0)
            return count >= 2

        state["weights"] = torch.ones(3)
        with Checkpointer(gate.url, state, schedule=Schedule(every_steps=100), storage_options=gate.options) as ckpt:
            switch(gate.hold)
            for state["step"] in (99, 199, 200, 201):
                step()
            switch(gate.open)
            until(is_committed)
            # The last save is deferred as well, and closing makes it.
            switch(gate.hold)
            for state["step"] in (399, 499, 500):
                step()
            state["step"] = "past the last boundary"
            switch(gate.open)

    cpu_ranks(2, scenario)
    steps = [info.step for info in list_checkpoints(gate.url)]
    assert steps == [load(info.path)["step"] for info in list_checkpoints(gate.url)]
    assert (steps[0], steps[2:]) == (100, [400, 501])
    assert 202 < steps[1] < 300


def test_failed_scheduled_saves_warn_and_then_raise_on_all_ranks_at_one_step(cpu_ranks, gate):
    def scenario(rank):
        warnings = []
        handler = logging.Handler()
        handler.emit = lambda record: warnings.append(record.getMessage())
        logging.getLogger("ckpt_service").addHandler(handler)
        schedule = Schedule(every_steps=1000, max_failures=2)
        with Checkpointer(
            gate.url, {"weights": torch.ones(3)}, schedule=schedule, storage_options=gate.options
        ) as ckpt:
            switch(gate.fail)
            ckpt.step(1000)
            with pytest.raises(CheckpointError, match=r"2 saves in a row have failed.* step 2000.* the gate is shut"):
                for step in range(2000, 2999):
                    ckpt.step(step)
                    time.sleep(0.01)
            switch(gate.open)
            ckpt.step(3000)
        logging.getLogger("ckpt_service").removeHandler(handler)
        return step, warnings

    (first, warnings), (second, _) = cpu_ranks(2, scenario)
    assert first == second
    assert ["step 1000 failed" in warnings[0], len(warnings)] == [True, 2]
    assert [info.step for info in list_checkpoints(gate.url)] == [3000]


def test_failures_that_nobody_waits_for_are_raised_by_a_later_save_or_the_close(cpu_ranks, gate):
    def scenario(rank):
        ckpt = Checkpointer(gate.url, {"weights": torch.ones(3)}, storage_options=gate.options)
        gate.fail()
        with pytest.raises(CheckpointError, match="6 saves in a row have failed"):
            for step in range(1, 20):
                ckpt.save(step)
        ckpt.save(30)
        with pytest.raises(CheckpointError, match=r"step 30 failed.* the gate is shut"):
            ckpt.close()
        with pytest.raises(CheckpointError, match="closed"):
            ckpt.step(2)

    cpu_ranks(1, scenario)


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


@pytest.mark.gpu
@pytest.mark.parametrize("gpu_bytes", [1 << 30, 40 << 20])
def test_spare_gpu_memory_lets_the_optimizer_go_on_and_the_checkpoint_has_the_earlier_values(tmp_path, gpu_bytes):
    kinds = [torch.float32, torch.bfloat16, torch.float64] * 3
    model = torch.nn.ParameterList(torch.randn(2049, 1025, dtype=kind, device="cuda").t() for kind in kinds)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    staging = Staging(host_bytes=16 << 20, gpu_bytes=gpu_bytes)
    with Checkpointer(tmp_path, {"model": model, "optimizer": optimizer}, staging=staging) as ckpt:
        for step in (1, 2):
            for parameter in model:
                parameter.grad = torch.ones_like(parameter)
            optimizer.step()
            before, allocated = zoo.whole(model), torch.cuda.memory_allocated()
            pending = ckpt.save(step)
            optimizer.step()
            assert pending._job.capture._stages.spare.memory is not None
            stage_bytes = 3 * ckpt._rank.session.keeper.pool.buffer_bytes
            assert torch.cuda.memory_allocated() - allocated <= gpu_bytes + stage_bytes + (2 << 20)
            zoo.assert_same(load(pending.wait().path)["model"], before)


@pytest.mark.gpu
@pytest.mark.parametrize("gpu_bytes", [0, 1 << 30])
def test_a_shard_of_several_batches_and_thousands_of_tensors_is_exact_paced_or_not(tmp_path, gpu_bytes):
    sizes = [7] * 2000 + [5_000_001] * 120
    model = nn.ParameterList(torch.randn(size, device="cuda") for size in sizes)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with Checkpointer(tmp_path, {"model": model, "optimizer": optimizer}, staging=Staging(gpu_bytes=gpu_bytes)) as ckpt:
        for step, is_paced in enumerate((False, True), 1):
            for parameter in model:
                parameter.grad = torch.ones_like(parameter)
            optimizer.step()
            before = [parameter.detach().clone() for parameter in model]
            pending = ckpt.save(step)
            if is_paced:
                until(pending.done)
            optimizer.step()
            assert ckpt.restore().step == step
            assert all(map(torch.equal, model, before))


@pytest.mark.gpu
@pytest.mark.parametrize("captured", ["before", "after"])
@pytest.mark.parametrize("make", [functools.partial(torch.optim.AdamW, capturable=True), torch.optim.SGD])
def test_steps_replayed_from_a_cuda_graph_are_never_torn_and_survive_a_rollback(tmp_path, make, captured):
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(12))).cuda()
    optimizer, batch, graph = make(model.parameters(), lr=1e-4), torch.randn(8, 2048).cuda(), torch.cuda.CUDAGraph()

    def step():
        optimizer.zero_grad(set_to_none=False)
        (model(batch) - 1).square().mean().backward()
        optimizer.step()

    def capture():
        with torch.cuda.stream(torch.cuda.Stream()):
            step()
        with torch.cuda.graph(graph):
            step()

    torch.cuda.synchronize()
    if captured == "before":
        capture()
    with Checkpointer(tmp_path, {"model": model, "optimizer": optimizer}) as ckpt:
        if captured == "after":
            capture()
        for number in (1, 2):
            expected, pending = zoo.whole(model), ckpt.save(number)
            for _ in range(20):
                graph.replay()
            assert_same(load(pending.wait().path)["model"], expected)
        unbroken = zoo.whole(model)
        assert not torch.equal(unbroken["0.weight"], expected["0.weight"])
        assert ckpt.restore().step == 2
        for _ in range(20):
            graph.replay()
        assert_same(zoo.whole(model), unbroken)


def test_warming_changes_no_byte_that_the_buffers_hold():
    arena = Arena.create(8 << 20)
    held = [torch.randint(256, (arena.buffer_bytes,), dtype=torch.uint8) for _ in range(arena.buffers)]
    for number, data in enumerate(held):
        arena.write(number, data.numpy())
    pool = Pool(arena)
    pool.warm(8 << 20, None)
    until(lambda: all(pool.view(number, 0, 1) for number in range(arena.buffers)))
    assert all(torch.equal(pool.buffer(number, len(data), None), data) for number, data in enumerate(held))
    pool.close()
