"""Replicas that share their reads, on threads, and with peers that fail."""

import itertools
import socket
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
import safetensors.torch
import torch

from ckpt_service import Source
from ckpt_service.errors import MismatchError, StorageError
from ckpt_service.interop.opening import open_saved
from ckpt_service.protocol.coordinator.restoring.rings import seats_for
from ckpt_service.protocol.messages.restoring import Inlet, Seat, Wants
from ckpt_service.protocol.network import LOOPBACK
from ckpt_service.storage.run import Candidate
from ckpt_service.storage.stores import Location
from ckpt_service.transfer.gpu.kernels import kernels_for
from ckpt_service.transfer.restore import links, plan, ring
from ckpt_service.transfer.restore.bounce_buffers import BounceBuffer
from ckpt_service.transfer.restore.in_place import InPlaceRestore
from ckpt_service.transfer.restore.links import Link, Listener
from ckpt_service.transfer.restore.plan import Fetch
from ckpt_service.transfer.restore.sharing import ReadBatch, ReadSharing
from tests.support import zoo
from tests.support.local import Checkpointer

SIZES = 3, 700_001, 1_000_000, 0, 65_536
LARGE = (8 << 20,)  # more than a socket's buffers hold


def model(device="cpu", sizes=SIZES):
    return torch.nn.ParameterList(torch.rand(size, device=device) for size in sizes)


class Replicas:
    """`read` has the bytes that each has taken from storage while it wrote its state."""

    def __init__(self, path, expected, device, sizes=SIZES):
        self._path, self._expected, self._form = path, expected, (device, sizes)
        self.nbytes = sum(tensor.nbytes for tensor in expected.values())

    def restore(self, count, prepare=lambda *_: None):
        self.read, barrier, wants = [0] * count, threading.Barrier(count, timeout=60), [None] * count

        def replica(rank):
            state, sharing, folder = {"model": model(*self._form)}, ReadSharing(), Location.of(self._path).open()
            candidate = Candidate(Location.of(self._path), Source(self._path), is_ours=False)
            saved = open_saved(candidate, state, rank, count, folder=folder)
            restoration = InPlaceRestore(saved, state, Source(saved.path, only=["model"]), rank, count)
            restoration.check({})
            sharing.host = LOOPBACK
            wants[rank] = sharing.wants(restoration.batches)
            self._count(folder.store, rank)
            prepare(rank, sharing, folder.store)
            barrier.wait()
            try:
                with sharing.seated(restoration.batches, seats_for(wants, ["a"] * count)[rank]) as own:
                    restoration.write(own)
            finally:
                sharing.stop_listening()
            zoo.assert_same(zoo.whole(state["model"]), self._expected)

        with ThreadPoolExecutor(count) as threads:
            return [one.exception() for one in [threads.submit(replica, rank) for rank in range(count)]]

    def _count(self, store, rank):
        read_into, lock = store.read_into, threading.Lock()

        def counting(path, offset, into):
            with lock:
                self.read[rank] += len(into)
            return read_into(path, offset, into)

        store.read_into = counting


@pytest.fixture(params=["ours", "safetensors"])
def replicas(request, device, monkeypatch):
    kernels_for(torch.empty(0, device=device).device)  # once, and not by each thread
    monkeypatch.setattr(plan, "FETCH_BYTES", 256 << 10)
    saved, url = model(), f"memory://{uuid.uuid4().hex}"
    if request.param == "ours":
        with Checkpointer(url, {"model": saved}) as ckpt:
            path = ckpt.save(1).wait().path
    else:
        path = f"{url}/model.safetensors"
        fsspec.filesystem("memory").pipe_file(path, safetensors.torch.save(saved.state_dict()))
    yield Replicas(path, zoo.whole(saved), device)
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.mark.sweep("ours-cpu-1", "ours-cpu-2", "ours-cpu-5", "safetensors-cpu-5")
@pytest.mark.parametrize("count", [1, 2, 5, 40])
def test_any_number_of_replicas_read_each_byte_once_and_in_even_shares(replicas, count):
    assert replicas.restore(count) == [None] * count
    assert replicas.nbytes <= sum(replicas.read) < 1.01 * replicas.nbytes
    assert max(replicas.read) <= replicas.nbytes / count + (512 << 10)


def flipping(send):
    def flipped(link, label, digest, data):
        damaged = bytearray(data)
        damaged[-1] = (damaged[-1] + 1) % 256  # which the next rank does not undo
        send(link, label, digest, memoryview(damaged))

    return flipped


def cutting(send):
    def cut(link, label, digest, data):
        send(link, label, digest, data[: len(data) // 2])
        link.end()

    return cut


def mislabelling(send):
    return lambda link, label, digest, data: send(link, label ^ 1, digest, data)


def silencing(_):
    return lambda *_: None


@pytest.mark.parametrize("fault", [flipping, cutting, mislabelling, silencing])
def test_a_rank_reads_for_itself_what_does_not_come_sound(replicas, monkeypatch, fault):
    monkeypatch.setattr(links, "SILENCE_S", 0.2)
    monkeypatch.setattr(Link, "send", fault(Link.send))
    assert replicas.restore(3) == [None] * 3
    assert min(replicas.read) >= replicas.nbytes


def test_a_rank_that_cannot_be_reached_reads_for_itself_and_still_serves_the_others(replicas):
    def prepare(rank, sharing, _):
        if rank == 1:
            sharing._listener.close()

    assert replicas.restore(4, prepare) == [None] * 4
    assert replicas.read[1] >= replicas.nbytes
    assert sum(replicas.read) < 2 * replicas.nbytes


def test_a_rank_whose_storage_fails_holds_no_other_up(replicas, monkeypatch):
    def refuse(*_):
        raise StorageError("it is down")

    def prepare(rank, _, store):
        if rank == 1:
            store.read_into = refuse

    monkeypatch.setattr(links, "SILENCE_S", 3600)
    first, second, third = replicas.restore(3, prepare)
    assert (first, str(second), third) == (None, "it is down", None)


def test_a_failure_on_all_ranks_while_each_is_sending_waits_for_nobody(monkeypatch):
    def overflow(*_):
        raise MismatchError("it would overflow")

    monkeypatch.setattr(links, "SILENCE_S", 3600)
    monkeypatch.setattr(ring, "THREADS", 1)
    monkeypatch.setattr(BounceBuffer, "place", overflow)
    with Checkpointer(url := f"memory://{uuid.uuid4().hex}", {"model": model(sizes=LARGE)}) as ckpt:
        replicas = Replicas(ckpt.save(1).wait().path, {}, "cpu", LARGE)
    assert list(map(str, replicas.restore(2))) == ["it would overflow"] * 2
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.mark.parametrize(("count", "size"), [(1, 2), (64, 64), (100, 512), (1000, 3)])
def test_each_fetch_has_one_reader_and_all_threads_have_work_in_a_ring_of_any_size(count, size):
    fetches = [Fetch(SimpleNamespace(identity="a"), start, start + 1, []) for start in range(count)]
    rounds = [ring._rounds(fetches, position, size) for position in range(size)]
    read = [[fetch.start for one in own for hops, fetch in one if not hops] for own in rounds]
    assert sorted(start for own in read for start in own) == list(range(count))
    assert max(map(len, read)) <= count // size + 1
    assert len(rounds[0]) >= min(count, 15)
    for own, next_ranks in itertools.pairwise(rounds):
        sent = [fetch.start for one in own for hops, fetch in one if hops < size - 1]
        assert sent == [fetch.start for one in next_ranks for hops, fetch in one if hops]


@pytest.mark.parametrize(("mib", "fetch_kib"), [(12, 256), (20, 512)])
def test_requests_grow_with_what_is_shared_alike_on_a_rank_that_needs_it_twice(monkeypatch, mib, fetch_kib):
    monkeypatch.setattr(plan, "FETCH_BYTES", 256 << 10)
    state, url = {"model": model(sizes=[mib << 18])}, f"memory://{uuid.uuid4().hex}"
    with Checkpointer(url, state) as ckpt:
        path = ckpt.save(1).wait().path
    saved = open_saved(Candidate(Location.of(path), Source(path), is_ours=False), state, 0, 1)
    reads = InPlaceRestore(saved, state, Source(saved.path, only=["model"]), 0, 1)._plan.reads
    for times in (1, 2):
        reading = ReadBatch(saved, [read._replace(shard=read.shard._replace(replicas=2)) for read in reads] * times, "")
        reading.take_seat(Seat(np.array(reading.offer(), np.uint64).tobytes(), 0, 2, Inlet("", 0, b"")))
        ((shared, _),) = reading._rings
        assert {fetch.end - fetch.start for one in shared._rounds for _, fetch in one} == {fetch_kib << 10}
    fsspec.filesystem("memory").rm(url, recursive=True)


def test_thousands_of_replicas_make_several_rings():
    wants = [Wants(bytes(8), Inlet("", rank, b"")) for rank in range(1030)]
    seats = [seat for (seat,) in seats_for(wants, ["a"] * 1030)]
    assert [seat.size for seat in seats if seat.position == 0] == [344, 343, 343]
    assert sorted(seat.successor.port for seat in seats) == list(range(1030))


def test_a_link_is_taken_only_from_who_knows_the_secret(monkeypatch):
    monkeypatch.setattr(links, "LINKING_S", 0.1)
    listener = Listener(LOOPBACK)
    socket.create_connection(listener.inlet[:2]).close()
    for secret, is_taken in ((bytes(32), False), (listener.inlet.secret, True)):
        (link,) = listener.link_up({(7, 0): listener.inlet._replace(secret=secret)}).values()
        assert (link.incoming is not None) == is_taken
        link.close()
    listener.close()


def test_ranks_sit_in_a_ring_for_each_set_of_reads_with_those_of_a_node_side_by_side():
    keys = [[1, 2, 10], [1, 3], [1, 2], [1, 3, 11], None]
    wants = [found and Wants(np.array(found, np.uint64).tobytes(), Inlet("", at, b"")) for at, found in enumerate(keys)]
    seats = [
        [(np.frombuffer(seat.keys, np.uint64).tolist(), seat.position, seat.size, seat.successor.port) for seat in own]
        for own in seats_for(wants, "ababa")
    ]
    assert seats == [
        [([1], 0, 4, 2), ([2], 0, 2, 2)],
        [([1], 2, 4, 3), ([3], 0, 2, 3)],
        [([1], 1, 4, 1), ([2], 1, 2, 0)],
        [([1], 3, 4, 0), ([3], 1, 2, 1)],
        [],
    ]
