"""A keeper's report must reach the coordinator, and a save is complete only with that of every rank."""

import asyncio
import functools
import itertools
import os
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray

from ckpt_service import Checkpointer, Schedule, TrainerGroup, connect, list_checkpoints, load
from ckpt_service.actors.group import sockets
from ckpt_service.actors.runtime.transport import NAMESPACE, RayTransport, wait_until_dead
from ckpt_service.errors import ServiceError
from ckpt_service.format.envelope import pack
from ckpt_service.format.manifest import Kind, Position
from ckpt_service.protocol import names
from ckpt_service.protocol.coordinator.saving.planner import SavePlan
from ckpt_service.protocol.coordinator.saving.states import TierState
from ckpt_service.protocol.coordinator.saving.tier_save import TierSave
from ckpt_service.protocol.messages.saving import Receipt, SaveRequest
from ckpt_service.protocol.transport import Retry
from ckpt_service.storage.run.run import Attempt
from tests.support.cluster.elastic import Tally, check_samples, pid_of, training
from tests.support.cluster.nodes import actor_named, crash
from tests.support.counting import Counting, steps_in
from tests.support.stores.gated import Gate
from tests.support.waiting import until


def stop_heartbeats(keeper):
    keeper._tasks._loops[0].cancel()


@pytest.mark.slow
def test_a_keeper_that_has_not_noticed_the_coordinators_death_reports_to_the_next(cluster, tmp_path):
    job, coordinators = Counting(), names.coordinator_prefix(str(tmp_path))
    with Checkpointer(tmp_path, job.state, timeout_s=20) as ckpt:
        keeper, first = actor_named(names.keeper_prefix(str(tmp_path), False)), actor_named(coordinators)
        ray.get(keeper.__ray_call__.remote(stop_heartbeats))
        job.step()
        ckpt.save(1).wait()
        crash(first)
        until(lambda: ckpt._rank.session.coordinator.endpoint.handle != first)
        job.step()
        assert ckpt.save(2).wait().step == 2
    assert steps_in(load(tmp_path)) == {2}


class Listener:
    def __init__(self):
        self.heard = []

    async def hear(self, news):
        self.heard.append(news)
        if len(self.heard) == 1:
            ports = [one.laddr.port for one in psutil.Process().net_connections() if one.status == psutil.CONN_LISTEN]
            sockets.cut_connections_to([(ray.util.get_node_ip_address(), port) for port in ports])
        return self.heard


@pytest.mark.slow
def test_news_is_sent_again_over_a_broken_connection_but_not_to_the_dead(nothing_left):
    name = f"listener/{uuid.uuid4().hex}"
    listener = ray.remote(Listener).options(name=name, namespace=NAMESPACE).remote()
    peer = RayTransport().peer(Listener, name, 60, Retry.ALWAYS)
    try:
        assert asyncio.run(peer.ask(Listener.hear, "done")) == ["done", "done"]
    finally:
        ray.kill(listener)
    wait_until_dead(listener)
    with pytest.raises(ServiceError, match="a listener is not on this process's Ray cluster"):
        peer.call(Listener.hear, "done")


def test_in_any_order_only_each_ranks_first_word_decides():
    words = [(rank, word) for rank in range(3) for word in (Receipt(rank, 1, pack([])), ServiceError("it died"))]
    for order in itertools.permutations(words):
        save = TierSave(Attempt(Position(1, 1), 1), SaveRequest(1, Kind.SHARDED), SavePlan(b"", [], [], 3), "abc", 0)
        first = {}
        for rank, word in order:
            first.setdefault(rank, word)
            save.report(rank, word)
            has_failed = any(isinstance(word, ServiceError) for word in first.values())
            assert (save.reports, save.state is TierState.DECIDING) == (first, has_failed or len(first) == 3)


@pytest.mark.slow
def test_a_worker_that_dies_after_its_upload_does_not_end_the_save_while_another_uploads(nothing_left, tmp_path):
    def ranks_heard(coordinator):
        return [list(save.reports) for save in coordinator._saves.commits.unsettled]

    gate, task = Gate(tmp_path), functools.partial(Tally, tmp_path)
    options = {"schedule": Schedule(memory_every_steps=1), "storage_options": gate.options, "use_gpu": False}
    with (
        TrainerGroup(task, gate.url, workers=2, **options) as group,
        ThreadPoolExecutor(1) as thread,
        training(group, gate.url) as live,
    ):
        live.settled(2)
        gate.exempt(0)
        with gate.holding():
            saving, coordinator = thread.submit(connect(gate.url).save), actor_named(names.coordinator_prefix(gate.url))
            until(lambda: ray.get(coordinator.__ray_call__.remote(ranks_heard)) == [[0]])
            os.kill(pid_of(tmp_path, 0), signal.SIGKILL)
            live.settled(2, recoveries=1)
            assert list_checkpoints(gate.url) == []
        saved = saving.result()
    assert saved.world_size == 2
    check_samples(load(saved.path), saved.step)
