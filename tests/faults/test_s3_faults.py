"""S3 as it goes wrong, through a proxy in front of a real server."""

import os
import re
import ssl
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import s3fs
import torch
from aiobotocore.session import AioSession

from ckpt_service import Checkpointer, CheckpointError, Keep, list_checkpoints, load
from ckpt_service.errors import DamageError, StorageError
from ckpt_service.storage.stores import s3 as s3_store, s3_client
from ckpt_service.storage.stores.location import Location
from tests.faults.job import Job, check_loaded
from tests.support.clock import Sleepless
from tests.support.counting import Counting, steps_in
from tests.support.stores import proxy as faults, s3
from tests.support.waiting import until

OBJECTS = r"^GET [^?]*$"
LISTINGS = r"^GET .*list-type"


@pytest.fixture
def proxy(s3_server):
    with faults.serve(s3_server.port) as proxy:
        proxy.url = f"s3://{s3.BUCKET}/{uuid.uuid4().hex}"
        proxy.options = s3_server.options | {"endpoint_url": proxy.endpoint}
        yield proxy


@pytest.mark.parametrize(
    ("fault", "pattern", "times"),
    [
        pytest.param(faults.refusal(503, "SlowDown"), "", 2, id="503"),
        pytest.param(faults.refusal(503, "SlowDown"), "PUT .*data", 7, id="503-seven-times"),
        pytest.param(faults.refusal(500, "InternalError"), "", 2, id="500"),
        pytest.param(faults.refusal(400, "ThrottlingException"), "PUT|GET", 2, id="400-from-kms"),
        pytest.param(faults.refusal(409, "ConditionalRequestConflict"), "PUT", 2, id="409"),
        pytest.param(faults.refusal(200, None), LISTINGS, 2, id="empty-listing"),
        (faults.reset, "", 2),
        (faults.lost_reply, "PUT|DELETE|POST", 1),
        (faults.cut_reply, "GET", 2),
        (faults.short_reply, "GET", 2),
        (faults.damaged_reply, OBJECTS, 2),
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
    proxy.inject(fault, LISTINGS)
    with pytest.raises(StorageError, match="cannot list"):
        folder.names()
    proxy.inject(faults.refusal(404, None), OBJECTS)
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


def test_a_multipart_upload_sends_no_md5_and_waits_for_a_slow_completion(proxy, tmp_path):
    def as_aws_may(exchange):
        if "Content-MD5" in exchange.headers:
            return faults.refusal(501, "NotImplemented")(exchange)  # a directory bucket
        time.sleep(1.5 * (exchange.command == "POST" and "uploadId" in exchange.path))
        faults.sound(exchange)

    (tmp_path / "file").write_text("weights")
    place = Location.of(proxy.url, proxy.options).open(patience_s=4) / "exported"  # a second of silence is a stall
    proxy.inject(as_aws_may)
    place.store.put_file(place.path, tmp_path / "file")
    assert sum(line.startswith("POST") and "uploadId" in line for line, _ in proxy.hits) == 1
    assert place.parent.get("exported") == b"weights"


def has_header(exchange, names):
    return any(name.lower().startswith(names) for name in exchange.headers)


@pytest.mark.parametrize(
    ("refusal", "pattern", "headers"),
    [
        pytest.param(faults.refusal(400, "InvalidArgument"), "", ("x-amz-checksum",), id="400"),
        pytest.param(faults.refusal(501, "NotImplemented"), "", ("x-amz-checksum",), id="501"),
        pytest.param(faults.refusal(400, "InvalidRequest"), "partNumber", ("x-amz-checksum",), id="only-in-parts"),
        pytest.param(faults.refusal(501, "NotImplemented"), "", ("x-amz-checksum", "content-md5"), id="md5-too"),
    ],
)
def test_a_store_that_refuses_crc32_works_and_is_asked_once(
    proxy, s3_server, tmp_path, monkeypatch, refusal, pattern, headers
):
    monkeypatch.setattr(s3_store, "_PART_BYTES", 5 << 20)
    (tmp_path / "file").write_bytes(data := os.urandom(6 << 20))
    proxy.inject(refusal, pattern, when=lambda exchange: has_header(exchange, headers))
    location = Location.of(proxy.url, proxy.options)
    with Job(location, Keep(last=1)) as job:
        job.open().save(1)
        job.save(2)
        assert job.restore() == 2
    place = location.open() / "exported"
    place.store.put_file(place.path, tmp_path / "file")
    assert proxy.hits and place.parent.get("exported") == data
    files = s3fs.S3FileSystem(**s3_server.options, skip_instance_cache=True)
    assert not files.call_s3("list_multipart_uploads", Bucket=s3.BUCKET, Prefix=place.path.partition("/")[2]).get(
        "Uploads"
    )
    proxy.hits.clear()
    place.store.put_file(place.path, tmp_path / "file")
    place.store.put(place.path, b"1")
    assert not proxy.hits


def test_a_store_that_refuses_crc32_still_rejects_a_damaged_upload(proxy, s3_server, tmp_path):
    if not s3_server.is_minio:
        pytest.skip("moto checks no checksum")
    damaged = set()

    def serve(exchange):
        kind = "partNumber" in exchange.path
        if has_header(exchange, "x-amz-checksum"):
            faults.refusal(400, "InvalidArgument")(exchange)
        elif exchange.command == "PUT" and kind not in damaged:
            damaged.add(kind)
            faults.damaged_upload(exchange)
        else:
            faults.sound(exchange)

    (tmp_path / "file").write_text("in parts")
    folder = Location.of(proxy.url, proxy.options).open()
    proxy.inject(serve)
    folder.put("object", b"whole")
    folder.store.put_file((folder / "file").path, tmp_path / "file")
    assert (folder.get("object"), folder.get("file"), len(damaged)) == (b"whole", b"in parts", 2)


def test_a_refusal_with_another_cause_is_reported_and_costs_no_checksum(proxy):
    folder = Location.of(proxy.url, proxy.options).open()
    proxy.inject(faults.refusal(400, "KMS.DisabledException"))
    with pytest.raises(StorageError, match="DisabledException"):
        folder.put("object", b"1")
    proxy.inject(faults.sound, when=lambda exchange: has_header(exchange, "x-amz-checksum-crc32"))
    folder.put("object", b"1")
    assert proxy.hits


def only_the_first_goes(exchange):
    key = re.search(r"<Key>(.*?)</Key>", exchange.body().decode())[1]
    exchange.server.proxy.direct.store.delete([f"{s3.BUCKET}/{key}"])
    exchange.reply(200, {}, f"<DeleteResult><Deleted><Key>{key}</Key></Deleted></DeleteResult>".encode())


@pytest.mark.parametrize(
    ("fault", "singles"), [(faults.sound, 0), (faults.refusal(501, "NotImplemented"), 4), (only_the_first_goes, 3)]
)
def test_objects_are_deleted_in_one_request_and_what_that_leaves_one_by_one(proxy, s3_server, fault, singles):
    folder, names = Location.of(proxy.url, proxy.options).open(), ["a", "b&<c>", "d[*]", "é f"]
    proxy.direct = Location.of(proxy.url, s3_server.options).open()
    for name in (*names, "stays"):
        folder.put(name, b"1")
    proxy.inject(lambda exchange: (fault if exchange.command == "POST" else faults.sound)(exchange))
    folder.delete(names)
    assert sorted(line.split()[0] for line, _ in proxy.hits) == ["DELETE"] * singles + ["POST"]
    assert folder.names() == ["stays"]


def test_the_keys_of_a_session_that_is_given_to_s3fs_are_used(s3_server, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
    (session := AioSession()).set_credentials(s3.KEY, s3.SECRET)
    options = {"endpoint_url": s3_server.endpoint, "session": session, "config_kwargs": {"connector_args": {}}}
    folder = Location.of(f"s3://{s3.BUCKET}/{uuid.uuid4().hex}", options).open()
    folder.put("object", b"1")
    assert folder.get("object") == b"1"


def test_credentials_that_were_missing_are_looked_for_again(proxy, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    options = {"endpoint_url": proxy.endpoint}
    with pytest.raises(StorageError, match="no credentials were found"):
        list_checkpoints(proxy.url, storage_options=options)
    (tmp_path / "credentials").write_text(f"[default]\naws_access_key_id={s3.KEY}\naws_secret_access_key={s3.SECRET}")
    assert list_checkpoints(proxy.url, storage_options=options) == []


def test_an_outage_of_a_minute_is_ridden_out(proxy, monkeypatch):
    with Job(Location.of(proxy.url, proxy.options)) as job:
        job.open()
        proxy.inject(faults.reset)
        monkeypatch.setattr(s3_client, "time", Sleepless(lambda slept_s: slept_s > 60 and proxy.heal()))
        outage = proxy.hits
        job.save(1)
        assert job.restore() == 1
    assert 10 < max(map(outage.count, outage)) < 200, "it backs off"


def without_the_condition(exchange):
    """The header is signed, so the same object is stored by other means."""
    folder = Location.of(f"s3:/{exchange.path}", exchange.server.proxy.direct).open()
    folder.store.put(folder.path, exchange.body())
    exchange.reply(200, {}, b"")


@pytest.mark.parametrize("fault", [faults.refusal(501, "NotImplemented"), without_the_condition])
def test_a_store_with_no_conditional_put_is_refused_unless_the_user_accepts_that(proxy, s3_server, fault):
    proxy.direct = s3_server.options
    proxy.inject(fault, "PUT", when=lambda exchange: "If-None-Match" in exchange.headers)
    with Job(Location.of(proxy.url, proxy.options)) as job, pytest.raises(StorageError, match="no conditional write"):
        job.open()
    location = Location.of(proxy.url, proxy.options | {"conditional_put": False})
    with Job(location) as old, Job(location) as new:
        old.open().save(1)
        assert new.open().restore() == 1
        with pytest.raises(CheckpointError, match="another job has taken over"):
            old.save(2)


def test_credentials_that_rotate_in_mid_save_are_read_again(proxy, s3_server, tmp_path, monkeypatch):
    def issue():
        key, secret, token = s3_server.temporary_keys()
        lines = f"aws_access_key_id={key}", f"aws_secret_access_key={secret}", f"aws_session_token={token}"
        (tmp_path / "credentials").write_text("\n".join(["[default]", *lines]))
        return key

    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    first = issue()
    with Job(Location.of(proxy.url, {"endpoint_url": proxy.endpoint})) as job, ThreadPoolExecutor(1) as thread:
        job.open().save(1)
        proxy.inject(
            faults.refusal(400, "ExpiredToken"), when=lambda exchange: first in exchange.headers["Authorization"]
        )
        saving = thread.submit(job.save, 2)
        until(lambda: len(proxy.hits) > 4)
        issue()
        assert saving.result().step == job.restore() == 2


@pytest.fixture
def tls(tmp_path):
    (certificate, key), context = s3.certify(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context, certificate


def test_a_profile_and_a_ca_bundle_reach_actors_that_started_without_them(
    cluster, s3_server, tls, tmp_path, monkeypatch
):
    (tmp_path / "credentials").write_text(f"[ours]\naws_access_key_id={s3.KEY}\naws_secret_access_key={s3.SECRET}")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "ours")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tls[1]))
    with faults.serve(s3_server.port, tls[0]) as proxy:
        url, options = f"s3://{s3.BUCKET}/{uuid.uuid4().hex}", {"endpoint_url": proxy.endpoint}
        with Checkpointer(url, {"weights": torch.arange(3)}, storage_options=options) as ckpt:
            ckpt.save(1).wait()
        assert load(url, storage_options=options)["weights"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("fault", [faults.sound, faults.cut_reply, faults.short_reply])
@pytest.mark.parametrize("has_tls", [False, True])
def test_a_range_passes_through_a_small_buffer_with_one_request(s3_server, tls, has_tls, fault):
    data, buffer, found = os.urandom(3_000_000), memoryview(bytearray(700_001)), bytearray(3_000_000)

    def take(start, count):
        found[start : start + count] = buffer[:count]

    with faults.serve(s3_server.port, tls[0] if has_tls else None) as proxy:
        options = s3_server.options | {"endpoint_url": proxy.endpoint, "client_kwargs": {"verify": tls[1]}}
        place = Location.of(f"s3://{s3.BUCKET}/{uuid.uuid4().hex}", options).open()
        place.store.put(place.path, data)
        proxy.inject(fault, "GET", times=None if fault is faults.sound else 1)
        for _ in range(2):  # the connection is used again
            assert place.store.read_through(place.path, range(5, len(data) - 3), buffer, take)
            assert found == bytes(5) + data[5:-3] + bytes(3)
        assert len(proxy.hits) == (2 if fault is faults.sound else 1)
        assert not place.store.read_through(place.path, range(5, len(data) + 1), buffer, take)


@pytest.mark.parametrize("tells_size", [True, False])
@pytest.mark.parametrize("has_tls", [False, True])
def test_a_range_that_comes_in_chunks_is_read_and_its_connection_is_kept(s3_server, tls, has_tls, tells_size):
    data = os.urandom(300_000)
    into = memoryview(bytearray(200_000))
    ports = set()

    def stream(exchange):
        ports.add(exchange.client_address[1])
        faults.chunked_reply(tells_size)(exchange)

    with faults.serve(s3_server.port, tls[0] if has_tls else None) as proxy:
        options = s3_server.options | {"endpoint_url": proxy.endpoint, "client_kwargs": {"verify": tls[1]}}
        folder = Location.of(f"s3://{s3.BUCKET}/{uuid.uuid4().hex}", options).open(patience_s=20)
        folder.put("object", data)
        proxy.inject(stream, OBJECTS)
        for offset in (0, 5):
            folder.read_into("object", offset, into)
            assert into == data[offset : offset + len(into)]
        assert len(ports) == 1
        assert folder.get("object") == data
        with pytest.raises(DamageError, match="ends before byte"):
            folder.read_into("object", 200_000, into)


def test_over_tls_the_certificate_is_checked(s3_server, tls):
    context, certificate = tls
    with faults.serve(s3_server.port, context) as proxy:
        url, options = f"s3://{s3.BUCKET}/{uuid.uuid4().hex}", s3_server.options | {"endpoint_url": proxy.endpoint}
        with pytest.raises(StorageError, match="certificate verify failed"):
            Location.of(url, options).open(patience_s=1).names()
        proxy.inject(faults.sound, r"\.data")
        with Job(Location.of(url, options | {"client_kwargs": {"verify": str(certificate)}})) as job:
            job.open().save(1)
            assert job.restore() == 1
        assert {line.split()[0] for line, _ in proxy.hits} == {"PUT", "GET"}
