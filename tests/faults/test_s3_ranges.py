"""Ranges are read from S3 with few requests and connections, with and without TLS."""

import os
import uuid

import pytest

from ckpt_service.errors import DamageError
from ckpt_service.storage.stores.location import Location
from tests.support.stores import proxy as faults, s3


@pytest.mark.sweep("False-cut_reply", "True-sound", "True-short_reply")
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


@pytest.mark.sweep("False-True", "True-False")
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
        proxy.inject(stream, faults.OBJECTS)
        for offset in (0, 5):
            folder.read_into("object", offset, into)
            assert into == data[offset : offset + len(into)]
        assert len(ports) == 1
        assert folder.get("object") == data
        with pytest.raises(DamageError, match="ends before byte"):
            folder.read_into("object", 200_000, into)
