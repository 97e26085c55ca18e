"""A keeper's report must arrive, or the coordinator waits for it until the timeout."""

import asyncio
import os
import signal
import uuid

import pytest
import ray

from ckpt_service import Checkpointer, load
from ckpt_service.actors import names, sockets
from ckpt_service.actors.rpc import RayPeers, Remote
from ckpt_service.errors import ServiceError
from tests.support.counting import Counting, steps_in
from tests.support.waiting import until


def actor_named(prefix):
    return next((ray.get_actor(name, names.NAMESPACE) for name in names.live(prefix)), None)


def stop_heartbeats(keeper):
    tell = keeper._tell
    keeper._tell = lambda method, *args: asyncio.sleep(0) if method == "heartbeat" else tell(method, *args)


def test_a_keeper_that_has_not_noticed_the_coordinators_death_reports_to_the_next(cluster, tmp_path):
    job, coordinators = Counting(), names.coordinators(str(tmp_path))
    with Checkpointer(tmp_path, job.state, timeout_s=20) as ckpt:
        keeper, first = actor_named(names.keepers(str(tmp_path), False)), actor_named(coordinators)
        ray.get(keeper.__ray_call__.remote(stop_heartbeats))
        job.step()
        ckpt.save(1).wait()
        os.kill(ray.get(first.__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)
        until(lambda: ckpt._session.coordinator.remote.handle != first)
        job.step()
        assert ckpt.save(2).wait().step == 2
    assert steps_in(load(tmp_path)) == {2}


class Listener:
    def __init__(self):
        self.heard = []

    async def hear(self, news):
        self.heard.append(news)
        if len(self.heard) == 1:
            sockets.cut_connections_to(sockets.listening_ports())
        return self.heard


def test_news_is_sent_again_over_a_broken_connection_but_not_to_the_dead(nothing_left):
    name, peers = f"listener/{uuid.uuid4().hex}", RayPeers("run")
    listener = Remote.start_here(Listener, name=name, title="a listener", timeout_s=60)
    try:
        assert asyncio.run(peers.deliver(name, "hear", "done", timeout_s=60)) == ["done", "done"]
    finally:
        listener.kill()
    with pytest.raises(ServiceError, match="a listener is not on this process's Ray cluster"):
        asyncio.run(peers.deliver(name, "hear", "done", timeout_s=60))
