"""Servers that lack or refuse a part of S3: checksums, deletes in bulk and conditional puts."""

import os
import re
import time

import pytest
import s3fs

from ckpt_service import CheckpointError, Keep
from ckpt_service.errors import StorageError
from ckpt_service.storage.stores import s3 as s3_store
from ckpt_service.storage.stores.location import Location
from tests.faults.job import Job
from tests.support.stores import proxy as faults, s3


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


@pytest.mark.sweep("400", "only-in-parts")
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
