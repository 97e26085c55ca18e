"""S3 as it goes wrong, through a proxy in front of a real server."""

import pytest
import torch

from ckpt_service import Checkpointer, CheckpointError, Keep, list_checkpoints, load
from ckpt_service.errors import StorageError
from ckpt_service.storage.stores import s3_client
from ckpt_service.storage.stores.location import Location
from tests.faults.job import Job, check_loaded
from tests.support.clock import Sleepless
from tests.support.counting import Counting, steps_in
from tests.support.stores import proxy as faults


@pytest.mark.parametrize(
    ("fault", "pattern", "times"),
    [
        pytest.param(faults.refusal(503, "SlowDown"), "", 2, id="503"),
        pytest.param(faults.refusal(503, "SlowDown"), "PUT .*data", 7, id="503-seven-times"),
        pytest.param(faults.refusal(500, "InternalError"), "", 2, id="500"),
        pytest.param(faults.refusal(400, "ThrottlingException"), "PUT|GET", 2, id="400-from-kms"),
        pytest.param(faults.refusal(409, "ConditionalRequestConflict"), "PUT", 2, id="409"),
        pytest.param(faults.refusal(200, None), faults.LISTINGS, 2, id="empty-listing"),
        (faults.reset, "", 2),
        (faults.lost_reply, "PUT|DELETE|POST", 1),
        (faults.cut_reply, "GET", 2),
        (faults.short_reply, "GET", 2),
        (faults.damaged_reply, faults.OBJECTS, 2),
        (faults.damaged_upload, "PUT", 2),
    ],
)
def test_passing_faults_are_ridden_out(proxy, s3_server, monkeypatch, fault, pattern, times):
    """The first tries of every request fail, through a start, saves, retention, a rollback and a resume."""
    if fault is faults.damaged_upload and not s3_server.is_minio:
        pytest.skip("moto checks no checksum")
    monkeypatch.setattr(s3_client, "time", Sleepless())
    proxy.inject(fault, pattern, times)
    with Job(Location.of(proxy.url, proxy.options), Keep(last=2)) as job:
        assert job.open().restore() is None
        for step in (1, 2, 3):
            job.save(step)
        assert job.restore(2) == 2
    assert len(proxy.hits) > len(set(proxy.hits)) or (times == 1 and proxy.hits)
    proxy.inject(fault, pattern, times)
    check_loaded(load(proxy.url, storage_options=proxy.options), 2)
    assert [info.step for info in list_checkpoints(proxy.url, storage_options=s3_server.options)] == [2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "method"), [(faults.stalled_upload, "PUT"), (faults.stalled_reply, "GET")])
def test_a_stall_is_dropped_and_tried_again_until_the_deadline(proxy, fault, method):
    folder, data = (
        Location.of(proxy.url, proxy.options).open(patience_s=6),
        torch.arange(4 << 20).numpy().data.cast("B"),
    )

    def write_and_read():
        folder.put("object", data)
        folder.read_into("object", 0, into := memoryview(bytearray(len(data))))
        return bytes(into)

    folder.names()
    proxy.inject(fault, method, times=2)
    assert write_and_read() == bytes(data)
    proxy.inject(fault, method)
    with pytest.raises(StorageError, match="no byte moved"):
        write_and_read()


@pytest.mark.parametrize(
    "fault", [faults.refusal(503, "SlowDown"), faults.refusal(404, None), faults.refusal(200, None)]
)
def test_a_failing_listing_or_gateway_is_never_taken_for_no_checkpoint(proxy, fault):
    folder = Location.of(proxy.url, proxy.options).open(patience_s=0.5)
    proxy.inject(fault, faults.LISTINGS)
    with pytest.raises(StorageError, match="cannot list"):
        folder.names()
    proxy.inject(faults.refusal(404, None), faults.OBJECTS)
    with pytest.raises(StorageError, match="cannot read"):
        folder.get("manifest")


@pytest.mark.slow
def test_a_lasting_fault_fails_every_rank_and_keeps_the_last_checkpoint_and_the_next_save_works(cpu_ranks, proxy):
    url, options = proxy.url, proxy.options

    def begin(rank):
        rank.job = Counting(rank.mesh(2))
        rank.own = Checkpointer(url, rank.job.state, keep=Keep(last=1), timeout_s=8, storage_options=options)

    def save(rank, steps):
        for _ in range(steps):
            rank.job.step()
        try:
            return rank.own.save(rank.job.state["count"]).wait().step
        except CheckpointError as error:
            return str(error)

    cpu_ranks(2, begin)
    assert cpu_ranks(2, save, 1) == [1, 1]
    for fault, pattern, message in (
        (faults.refusal(403, "AccessDenied"), "PUT .*rank-00001", "access was denied"),
        (faults.refusal(500, "InternalError"), "PUT .*manifest", "InternalError"),
        (faults.stalled_upload, "PUT .*rank-00001", "did not finish writing within timeout_s=8"),
    ):
        proxy.inject(fault, pattern)
        first, second = cpu_ranks(2, save, 1)
        assert message in first and first == second
        assert steps_in(load(url, storage_options=options)) == {1}
    proxy.heal()
    assert cpu_ranks(2, save, 0) == [4, 4]  # the very step that failed
    cpu_ranks(2, lambda rank: rank.own.close())
    assert [info.step for info in list_checkpoints(url, storage_options=options)] == [4]
    assert steps_in(load(url, storage_options=options)) == {4}


def test_a_lost_reply_to_the_end_of_a_multipart_upload_is_no_failure(proxy, tmp_path):
    (tmp_path / "file").write_text("weights")
    place = Location.of(proxy.url, proxy.options).open() / "exported"
    proxy.inject(faults.lost_reply, "POST .*uploadId", times=1)
    place.store.put_file(place.path, tmp_path / "file")
    assert proxy.hits and place.parent.get("exported") == b"weights"


def test_an_outage_of_a_minute_is_ridden_out(proxy, monkeypatch):
    with Job(Location.of(proxy.url, proxy.options)) as job:
        job.open()
        proxy.inject(faults.reset)
        monkeypatch.setattr(s3_client, "time", Sleepless(lambda slept_s: slept_s > 60 and proxy.heal()))
        outage = proxy.hits
        job.save(1)
        assert job.restore() == 1
    assert 10 < max(map(outage.count, outage)) < 200, "it backs off"
