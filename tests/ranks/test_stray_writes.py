"""Writes outside optimizer.step, by any means and at any moment: no checkpoint is wrong, and the job goes on saving."""

import ctypes
import random
import threading
import time
from contextlib import contextmanager, nullcontext, suppress

import pytest
import torch
from torch import nn

from ckpt_service import CheckpointError, Schedule, Staging, list_checkpoints, load
from ckpt_service.errors import SpoiledError
from ckpt_service.transfer.gpu import cuda
from tests.support import logs, zoo
from tests.support.local import Checkpointer, connect
from tests.support.waiting import until


class Training:
    """Trained, frozen and averaged weights, too large to be cloned. A step adds 1 to those that are trained."""

    def __init__(self, device, size=2_200_000):
        def weights(trained):
            sizes = (size, size // 100, 3)
            return nn.ParameterList(nn.Parameter(torch.rand(n, device=device), trained) for n in sizes)

        torch.manual_seed(0)
        self.model = nn.ModuleDict({"trained": weights(True), "frozen": weights(False)})
        self.model.trained.append(torch.rand(300, 200, device=device).t())
        self.optimizer = torch.optim.SGD(self.model.trained.parameters(), lr=1, maximize=True)
        self.state = {"model": self.model, "optimizer": self.optimizer, "ema": torch.rand(size, device=device)}
        for parameter in self.model.trained:
            parameter.grad = torch.ones_like(parameter)

    def tensors(self):
        return {**self.model.state_dict(), "ema": self.state["ema"]}

    def truth(self):
        return {name: tensor.clone() for name, tensor in self.tensors().items()}


def check(info, truth):
    loaded = load(info.path)
    zoo.assert_same({**loaded["model"], "ema": loaded["ema"]}, truth)


@contextmanager
def before_the_copy(ckpt):
    """Holds the copy of a save that starts inside, so that a write there is sure to come first."""
    with ckpt._rank.session.keeper.undisturbed():
        yield
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()


def element_of(tensor, rng):
    return tensor.detach()[tuple(rng.randrange(size) for size in tensor.shape)]


def in_place(tensor, rng):
    tensor.mul_(0.5)


def one_element_through_data(tensor, rng):
    element_of(tensor.data, rng).data.add_(1)


def by_address(tensor, rng):
    value, address = torch.full((), rng.random(), device=tensor.device), element_of(tensor, rng).data_ptr()
    if tensor.is_cuda:
        cuda.Queue(torch.cuda.current_stream()).copy(address, value.data_ptr(), 4)
    else:
        ctypes.memmove(address, value.data_ptr(), 4)


def swap_and_undo(tensor, rng):
    kept = tensor.clone()
    tensor.data.zero_()
    time.sleep(rng.random() * 0.02)
    tensor.data.copy_(kept)


def from_elsewhere(tensor, rng):
    """On another thread, or on another stream."""
    if tensor.is_cuda:
        (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            tensor.data.neg_()
        torch.cuda.current_stream().wait_stream(stream)
    else:
        (thread := threading.Thread(target=tensor.data.neg_)).start()
        thread.join()


@pytest.mark.sweep("cpu-0")
@pytest.mark.parametrize("seed", range(6))
def test_no_committed_checkpoint_is_wrong_whenever_and_however_it_is_written_to(tmp_path, device, seed):
    rng, job = random.Random(seed), Training(device, 40_000_000 if device == "cuda" else 2_200_000)
    ways = [in_place, one_element_through_data, by_address, swap_and_undo, from_elsewhere]
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            job.model.trained[0].data.add_(1)
        ways.append(lambda *_: graph.replay())
    staging = Staging(host_bytes=rng.choice([None, 1 << 30]), gpu_bytes=(1 << 30) * (seed % 3 == 2))
    schedule = Schedule(every_steps=1, memory_every_steps=1 if seed % 3 == 1 else None)
    outcomes = set()
    for turn in range(3):  # a job soon learns what to copy early, and a new one has not
        url, truths = tmp_path / str(turn), {}
        with Checkpointer(url, job.state, schedule=schedule, staging=staging, incremental=seed >= 3) as ckpt:
            for step in range(1, 5):
                job.optimizer.step()
                truths[step] = job.truth()
                is_sure = step == 1 and turn == 0
                with before_the_copy(ckpt) if is_sure else nullcontext():
                    if not (pending := not is_sure and rng.random() < 0.3 and ckpt.save(step)):
                        ckpt.step(step)
                    for _ in range(0 if step == 4 else rng.randrange(is_sure, 4)):
                        time.sleep(rng.choice([0, 0.002, 0.02]) * rng.random())
                        tensor = job.model.trained[0].data if is_sure else rng.choice(list(job.tensors().values()))
                        (in_place if is_sure else rng.choice(ways))(tensor, rng)
                if pending:
                    with suppress(SpoiledError):
                        pending.wait()
        saved = list_checkpoints(url)
        for info in saved:
            check(info, truths[info.step])
        outcomes |= {step in [info.step for info in saved] for step in truths}
    assert outcomes == {True, False}


@pytest.mark.sweep("cpu-ddp")
@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
@pytest.mark.usefixtures("no_save_is_deferred")
def test_a_save_that_one_rank_spoils_is_made_up_by_all_at_the_next_step_with_one_warning(ranks, tmp_path, layout):
    def scenario(rank):
        job, truths = zoo.build(rank, layout), {}
        with logs.captured() as warnings, Checkpointer(tmp_path, job.state, schedule=Schedule(every_steps=3)) as ckpt:
            for step in range(1, 11):
                job.train(step)
                truths[step] = job.whole()
                locals_ = [getattr(item.data, "_local_tensor", item.data) for item in job.model.parameters()]
                kept = [local.clone() for local in locals_]
                with before_the_copy(ckpt) if step == 3 else nullcontext():
                    ckpt.step(step)
                    for local in locals_ * rank.number:
                        local.zero_()
                ckpt.fence()
                for local, values in zip(locals_, kept, strict=True):
                    local.copy_(values)
            status = connect(tmp_path).status()
            torch.distributed.barrier()  # the job has ended once any rank has closed
        return truths, warnings, status.failed_saves

    (truths, (warning,), failed), (_, elsewhere, _) = ranks(2, scenario)
    assert [info.step for info in list_checkpoints(tmp_path)] == [4, 6, 9]
    for info in list_checkpoints(tmp_path):
        zoo.assert_same(zoo.from_load(load(info.path)), truths[info.step])
    assert "step 3" in warning and "on rank 1: model." in warning and (failed, elsewhere) == (0, [])


def test_only_what_was_written_to_is_copied_early_until_more_of_its_kind_is(tmp_path, device):
    job = Training(device)
    names = [("model", f"trained.{at}") for at in range(4)] + [("model", "frozen.0"), ("ema", "")]

    def late_at(step, written=None):
        job.optimizer.step()
        with before_the_copy(ckpt) if written is not None else nullcontext():
            ckpt.step(step)
            saver = ckpt._rank.saver
            late = dict(zip((piece.name for piece in saver.last.pieces), saver.last.capture._is_late, strict=True))
            if written is not None:
                written.data.add_(1)
        return [int(late[name]) for name in names]

    with Checkpointer(tmp_path, job.state, schedule=Schedule(every_steps=1)) as ckpt:
        assert late_at(1, job.model.trained[1]) == [1, 1, 1, 1, 1, 1]
        assert late_at(2) == [0, 0, 0, 0, 0, 0]
        assert late_at(3) == [1, 0, 1, 1, 1, 1]
        ckpt._rank.saver.settle()
        ckpt._rank.saver._overlap.on_spoiled(names[:1], ckpt._rank.saver.last.pieces)
        assert late_at(4) == [0, 0, 0, 0, 0, 1]


@pytest.mark.parametrize("is_undone", [True, False])
def test_closing_makes_up_a_spoiled_save_if_the_state_is_as_it_was_and_else_raises(tmp_path, device, is_undone):
    job = Training(device)
    ckpt = Checkpointer(tmp_path, job.state, schedule=Schedule(every_steps=1))
    job.optimizer.step()
    truth = job.truth()
    with before_the_copy(ckpt):
        ckpt.step(1)
        job.state["ema"].neg_()
    ckpt.fence()
    if is_undone:
        job.state["ema"].neg_()
        ckpt.close()
        (info,) = list_checkpoints(tmp_path)
        check(info, truth)
    else:
        with pytest.raises(CheckpointError, match=r"step 1 was spoiled by a write .* and never made"):
            ckpt.close()
        assert list_checkpoints(tmp_path) == []


def test_an_explicit_save_raises_for_trained_weights_and_has_copied_all_others_when_it_returns(tmp_path, device):
    job = Training(device)
    with Checkpointer(tmp_path, job.state) as ckpt:
        truth, pending = job.truth(), ckpt.save(1)
        job.state["ema"].zero_()
        job.model.frozen[0].data.zero_()
        check(pending.wait(), truth)
    with Checkpointer(tmp_path / "other", {"model": job.model.trained, "optimizer": job.optimizer}) as ckpt:
        job.optimizer.step()
        with before_the_copy(ckpt):
            pending = ckpt.save(2)
            job.model.trained[2].data[1] += 1
        with pytest.raises(CheckpointError, match=r"model\.2 changed outside optimizer\.step .* fence\(\)"):
            pending.wait()


def test_an_operators_save_that_is_spoiled_is_asked_for_again(tmp_path):
    job, found, truths = Training("cpu"), [], {}
    with Checkpointer(tmp_path, job.state) as ckpt:
        (operator := threading.Thread(target=lambda: found.append(connect(tmp_path).save()))).start()

        def step():
            job.optimizer.step()
            number = len(truths) + 1
            truths[number] = job.model.trained[2].detach().clone()
            with before_the_copy(ckpt) if ckpt._rank.saver.last is None else nullcontext():
                ckpt.step(number)
                job.model.trained[2].data.add_(1)
            return found

        until(step)
        operator.join()
        assert (connect(tmp_path).status().deferred_saves, len(list_checkpoints(tmp_path))) == (1, 1)
    assert torch.equal(load(tmp_path)["model"]["trained.2"], truths[found[0].step])
