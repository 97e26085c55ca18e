"""Copies from a GPU are exact: through spare memory, in batches, and beside a CUDA graph."""

import functools

import pytest
import torch
from torch import nn

from ckpt_service import Staging, load
from ckpt_service.memory.arena import Arena
from ckpt_service.transfer.host.pool import Pool
from tests.support import zoo
from tests.support.local import Checkpointer
from tests.support.waiting import until
from tests.support.zoo import assert_same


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
            assert pending._job.capture._stages.reserve.memory is not None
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
