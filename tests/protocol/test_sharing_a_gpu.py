"""A job that works on a GPU without us works with us: its graphs, its memory and its choice of device."""

import ctypes
import gc
import threading
from contextlib import ExitStack, contextmanager

import pytest
import torch
from torch import nn

from ckpt_service import Schedule, Staging, list_checkpoints, load
from ckpt_service.transfer.gpu import cuda
from ckpt_service.transfer.gpu.graph import Graph
from ckpt_service.transfer.gpu.headroom import BorrowedMemory
from tests.support import zoo
from tests.support.local import Checkpointer, connect
from tests.support.waiting import until

pytestmark = pytest.mark.gpu

MIB = 1 << 20


class Job:
    """It has 384 MiB of state, and its pass needs more than that."""

    def __init__(self):
        self.model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(8))).cuda()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def step(self, more_bytes=0):
        held = torch.empty(more_bytes, dtype=torch.uint8, device="cuda")
        self.model(torch.randn(8192, 2048, device="cuda")).square().mean().backward()
        del held
        self.optimizer.step()
        self.optimizer.zero_grad()


def start_afresh():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


@contextmanager
def room_beyond_the_peak(nbytes):
    """Limit this process to what a `Job` needs by itself, and so much more."""
    for _ in range(2):  # the first makes cuBLAS's workspaces, which stay
        start_afresh()
        job = Job()
        for _ in range(3):
            job.step()
        limit = torch.cuda.max_memory_reserved() + nbytes
        del job
    start_afresh()
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        yield limit
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.fixture
def replays(monkeypatch):
    """The graphs that saves have replayed."""
    replayed, replay = [], Graph.replay
    monkeypatch.setattr(Graph, "replay", lambda graph, stream: (replayed.append(graph), replay(graph, stream)))
    return replayed


@pytest.mark.parametrize("just_after", ["opening", "a save"])
def test_a_graph_can_be_captured_while_our_threads_pin_and_copy(tmp_path, caplog, just_after):
    weights = nn.ParameterList(torch.rand(16 * MIB, device="cuda") for _ in range(32))
    optimizer = torch.optim.SGD(weights.parameters())
    counter, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    with Checkpointer(tmp_path, {"weights": weights, "optimizer": optimizer}) as ckpt, ExitStack() as held_back:
        keeper = ckpt._rank.session.keeper
        held_back.enter_context(keeper.pool.paused())
        if just_after == "a save":
            optimizer.step()
            held_back.enter_context(keeper.undisturbed())
            pending = ckpt.save(1, metrics={"count": counter})
        with torch.cuda.graph(graph):
            assert len(keeper.pool._pinned) < 32
            held_back.close()
            until(lambda: len(keeper.pool._pinned) >= 32 or caplog.messages)
            until(lambda: just_after == "opening" or pending.done())
            counter += 1
        graph.replay()
        assert counter.item() == 1
        saved = pending if just_after == "a save" else ckpt.save(1)
        zoo.assert_same(load(saved.wait().path)["weights"], zoo.whole(weights))
    assert caplog.messages == []


@pytest.mark.parametrize(("spare_mib", "has_stage"), [(64, False), (170, True), (1000, True)])
def test_a_job_that_fits_without_us_fits_with_a_save_at_every_step(tmp_path, replays, spare_mib, has_stage):
    with room_beyond_the_peak(spare_mib * MIB) as limit:
        job, truths = Job(), {}
        with Checkpointer(tmp_path, job.state) as ckpt:
            for step in range(1, 6):
                job.step()
                truths[step] = zoo.whole(job.model)
                ckpt.save(step)
            job.step()
    for step, truth in truths.items():
        zoo.assert_same(load(tmp_path, step=step, only=["model"])["model"], truth)
    assert bool(replays) == has_stage, (limit, torch.cuda.max_memory_reserved())


def test_a_job_whose_needs_grow_gets_the_memory_that_saves_had_borrowed(tmp_path, replays):
    with room_beyond_the_peak(576 * MIB):
        job = Job()
        with Checkpointer(tmp_path, job.state) as ckpt:
            job.step()
            for step, more_bytes in enumerate([0, 512 * MIB, 512 * MIB, 512 * MIB]):
                job.step(more_bytes)
                truth, pending = zoo.whole(job.model), ckpt.save(step)
                job.step(more_bytes)
                zoo.assert_same(load(pending.wait().path)["model"], truth)
    assert replays


def test_saves_go_on_leaving_room_for_a_peak_that_has_passed():
    start_afresh()
    borrowed = BorrowedMemory(torch.device("cuda", 0))
    peak = torch.empty(1024 * MIB, dtype=torch.uint8, device="cuda")
    limit = torch.cuda.max_memory_reserved() + 130 * MIB
    del peak
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            taken = [len(borrowed.take(64 * MIB, 3, 0)) for _ in range(3)]
            start_afresh()
            taken.append(len(borrowed.take(64 * MIB, 3, 0)))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert taken == [64 * MIB] * 4


def test_with_no_headroom_the_stage_is_part_of_the_memory_that_the_user_gave(tmp_path, replays):
    with room_beyond_the_peak((256 + 64) * MIB):
        job = Job()
        with Checkpointer(tmp_path, job.state, staging=Staging(gpu_bytes=256 * MIB)) as ckpt:
            for step in range(3):
                job.step()
                job.step()
                truth, pending = zoo.whole(job.model), ckpt.save(step)
                job.step()
                zoo.assert_same(load(pending.wait().path)["model"], truth)
    assert replays


def empty_the_cache(_):
    torch.cuda.empty_cache()


def have_the_next_save_pin_a_buffer_again(ckpt):
    ready = ckpt._rank.session.keeper.pool._ready
    ready[0] = ready[0][:MIB]


@pytest.mark.parametrize("move_memory", [empty_the_cache, have_the_next_save_pin_a_buffer_again])
def test_the_graphs_of_a_copy_are_kept_until_their_memory_may_have_moved(tmp_path, replays, move_memory):
    start_afresh()
    job, graphs = Job(), []
    with Checkpointer(tmp_path, job.state) as ckpt:
        job.step()
        for step in range(4):
            job.step()
            if step == 2:
                move_memory(ckpt)
            zoo.assert_same(load(ckpt.save(step).wait().path)["model"], zoo.whole(job.model))
            graphs.append(set(replays))
            replays.clear()
    assert graphs[0] == graphs[1] and graphs[2] == graphs[3] and not graphs[1] & graphs[2]


def test_a_loop_that_fences_for_itself_and_has_no_torch_optimizer_gets_a_stage(tmp_path, replays):
    start_afresh()
    weights = nn.ParameterList([torch.zeros(MIB, device="cuda")])
    with Checkpointer(tmp_path, {"weights": weights}, schedule=Schedule(every_steps=10)) as ckpt:
        saver = ckpt._rank.saver
        saver.is_fenced = True
        for step in range(1, 12):
            saver.before_optimizer_step()
            weights[0].data += 1
            ckpt.step(step)
    assert load(tmp_path, step=10)["weights"]["0"].unique().tolist() == [10]
    assert replays


def test_snapshots_that_take_turns_in_the_buffers_each_hold_their_own_step(tmp_path):
    job = Job()
    with Checkpointer(tmp_path, job.state, schedule=Schedule(every_steps=4, memory_every_steps=1)) as ckpt:
        for step in range(1, 8):
            job.step()
            truth = zoo.whole(job.model)
            ckpt.step(step)
            job.step()
            until(lambda step=step: connect(tmp_path).status().snapshot_step == step)
            assert ckpt.restore().step == step
            zoo.assert_same(zoo.whole(job.model), truth)
    assert [info.step for info in list_checkpoints(tmp_path)] == [4]


@pytest.mark.parametrize("state_on", ["cuda", "cpu"])
def test_our_threads_have_the_jobs_device_before_they_touch_cuda(tmp_path, state_on):
    """A thread with no context would make one on GPU 0."""
    contexts = []

    def note_context(frame, event, _):
        code = frame.f_code
        if event == "call" and (code.co_filename.endswith("torch/cuda/streams.py") or code.co_name == "cudart"):
            cuda.call("cuCtxGetCurrent", ctypes.byref(context := ctypes.c_void_p()))
            contexts.append(context.value)

    loss = torch.ones((), device="cuda")
    threading.setprofile(note_context)
    try:
        with Checkpointer(tmp_path, {"weights": nn.Linear(8192, 8192, device=state_on)}) as ckpt:
            assert ckpt.save(1, metrics={"loss": loss}).wait().metrics == {"loss": 1}
    finally:
        threading.setprofile(None)
    assert set(contexts) == {cuda.context_of(loss.device).value}
