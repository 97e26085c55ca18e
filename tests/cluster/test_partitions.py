"""A TrainerGroup on three hosts, which go silent or cannot reach each other."""

import ctypes
import functools
import os
import socket
import time

import pytest
import torch.distributed as dist

from ckpt_service import CheckpointError, Schedule, TrainerGroup, load
from tests.soak_hosts import soak
from tests.support.cluster.elastic import Tally, check_samples, steps_taken, training
from tests.support.cluster.hosts import ADDRESSES, NAMES, RayOnHosts, on_test_hosts
from tests.support.cluster.nodes import SLOT
from tests.support.offline import report_of
from tests.support.waiting import until

WORKERS = "ray::Trainer"


class Connected(Tally):
    """Has a connection of its own, and a second gloo group, and can keep its worker from answering."""

    def setup(self, ctx):
        if not hasattr(socket, "of_the_task"):
            server = socket.create_server((ADDRESSES[socket.gethostname()], 0))
            socket.of_the_task = socket.create_connection(server.getsockname()), server.accept()[0], server
        self.group = dist.new_group()
        return super().setup(ctx)

    def step(self, ctx):
        client, accepted, _ = socket.of_the_task
        client.sendall(b"!")
        assert accepted.recv(1) == b"!"
        self.group.barrier().wait()
        if ctx.rank == 1 and (busy := self.folder / "busy").exists():
            ctypes.PyDLL(None).sleep(12)  # holds the GIL
            busy.unlink()
        super().step(ctx)


def group_on(hosts, workers, **options):
    options |= {"resources_per_worker": SLOT, "schedule": Schedule(memory_every_steps=1), "use_gpu": False}
    return TrainerGroup(functools.partial(Connected, hosts.folder), hosts.url, workers=workers, **options)


def cut_and_check(hosts, live, lost, count):
    """Cut a host off, which must cause the group's recovery number `count`."""
    survivors = {host: hosts.processes(host, WORKERS) for host in NAMES if host != lost}
    hosts.cut(lost)
    began = time.monotonic()
    recovery = live.until(lambda status: len(status.recoveries) == count).recoveries[-1]
    taken = len(steps_taken(hosts.folder))
    until(lambda: len(steps_taken(hosts.folder)) > taken)
    print(f"training again {time.monotonic() - began:.1f} s after {lost} was cut: {recovery}")
    assert f"its host, {ADDRESSES[lost]}, which has gone silent" in recovery.cause
    assert (recovery.tier, recovery.world_size, recovery.steps_lost <= 2) == ("memory", 2, True)
    assert {host: hosts.processes(host, WORKERS) for host in survivors} == survivors
    live.settled(2)


def blamed(hosts):
    return [(one["fate"], one["host"]) for one in report_of(hosts.url)["failures"]]


@on_test_hosts
def test_a_host_is_cut_and_the_others_train_on_in_their_processes(hosts):
    RayOnHosts(hosts)
    with group_on(hosts, (2, 3)) as group, training(group, hosts.url) as live:
        live.settled(3)
        cut_and_check(hosts, live, "a", count=1)
    check_samples(load(hosts.url), live.result.step)
    assert blamed(hosts) == [("lost", "a")]


@pytest.mark.soak
@on_test_hosts
def test_each_host_is_cut_in_turn_and_the_others_train_on_in_their_processes(hosts):
    cluster = RayOnHosts(hosts)
    with group_on(hosts, (2, 3)) as group, training(group, hosts.url) as live:
        live.settled(3)
        (hosts.folder / "busy").touch()
        until(lambda: not (hosts.folder / "busy").exists())
        assert live.settled(3).recoveries == []
        for count, lost in enumerate(NAMES, 1):
            cut_and_check(hosts, live, lost, count)
            hosts.heal()
            live.until(lambda status: cluster.revive() or status.world_size == 3)
            live.settled(3)
    assert len(live.result.recoveries) == 3
    assert blamed(hosts) == [("lost", name) for name in NAMES]
    check_samples(load(hosts.url), live.result.step)


@pytest.mark.soak
@on_test_hosts
def test_a_group_does_not_grow_onto_a_host_that_it_cannot_reach_and_nothing_outlives_the_head(hosts):
    os.environ["RAY_gcs_rpc_server_reconnect_timeout_s"] = "15"  # noqa: SIM112
    cluster = RayOnHosts(hosts, "ab")
    with group_on(hosts, (2, 3), max_retries=0) as group:
        with training(group, hosts.url) as live:
            live.settled(2)
            hosts.cut_between("a", "c")
            cluster.add("c")
            live.until(lambda _: group._supervisor.fleet.last_end == "cannot reach all of the others")
            live.settled(2)
            hosts.heal()
            live.settled(3)
        assert steps_taken(hosts.folder) == list(range(1, live.result.step + 1))
    check_samples(load(hosts.url), live.result.step)

    def lose_the_head(*_):
        hosts.kill("outside", "gcs/gcs_server")
        hosts.kill("a", WORKERS)
        for host in NAMES:
            hosts.cut(host)

    with (
        group_on(hosts, 3) as group,
        pytest.raises(CheckpointError, match=r"cannot go on, since Ray's head .* is gone"),
    ):
        group.train(10**9, on_progress=lose_the_head)
    until(lambda: not any(hosts.processes(host, kind) for host in NAMES for kind in (WORKERS, "ray::Keeper")))


@pytest.mark.soak
@on_test_hosts
def test_a_short_soak_on_hosts(hosts):
    soak(hosts, faults=3, seed=0)
