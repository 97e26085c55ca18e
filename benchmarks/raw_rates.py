"""What storage itself can do: objects of 64 MiB from host memory on many threads, with no checksum and no metadata."""

import functools
import http.client
import os
import shutil
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import botocore.session
import numpy as np
from botocore.config import Config

from tests.support.stores import s3

OBJECT_BYTES = 64 << 20
THREADS = 16


class Raw:
    def __init__(self, nbytes):
        self.sizes = [min(OBJECT_BYTES, nbytes - start) for start in range(0, nbytes, OBJECT_BYTES)]
        noise = np.random.default_rng(0).bytes(OBJECT_BYTES)
        self.data = [bytearray(noise) for _ in range(min(THREADS, len(self.sizes)))]

    def write_s(self, folder):
        def write(number):
            with open(Path(folder, str(number)), "wb", buffering=0) as file:
                file.write(self._object(number))
                os.fsync(file.fileno())

        os.makedirs(folder)
        seconds = self._timed(write)
        shutil.rmtree(folder)
        return seconds

    def put_and_get_s(self, server, bucket_folder):
        keys = {"aws_access_key_id": s3.KEY, "aws_secret_access_key": s3.SECRET, "region_name": "us-east-1"}
        config = Config(signature_version="s3v4")
        local = threading.local()
        client = botocore.session.get_session().create_client("s3", endpoint_url=server.endpoint, config=config, **keys)
        targets = [bytearray(data) for data in self.data]

        connect = http.client.HTTPConnection
        if server.certificate:
            context = ssl.create_default_context(cafile=server.certificate)
            connect = functools.partial(http.client.HTTPSConnection, context=context)

        def signed(method):
            names = ({"Bucket": s3.BUCKET, "Key": f"raw/{number}"} for number in range(len(self.sizes)))
            return ["{0.path}?{0.query}".format(urlsplit(client.generate_presigned_url(method, one))) for one in names]

        def request(method, path, body=None):
            local.connection = getattr(local, "connection", None) or connect("127.0.0.1", server.port)
            local.connection.request(method, path, body)
            reply = local.connection.getresponse()
            assert reply.status == 200, reply.read()
            return reply

        def get(number):
            assert request("GET", gets[number]).readinto(targets[number % len(targets)]) == self.sizes[number]

        puts = signed("put_object")
        gets = signed("get_object")
        seconds = (
            self._timed(lambda number: request("PUT", puts[number], self._object(number)).read()),
            self._timed(get),
        )
        shutil.rmtree(Path(bucket_folder, s3.BUCKET, "raw"))
        return seconds

    def obstore_s(self, server, bucket_folder):
        """The same through a client that is written in Rust. It reads into memory of its own."""
        from obstore.store import S3Store

        keys = {"access_key_id": s3.KEY, "secret_access_key": s3.SECRET, "unsigned_payload": True}
        trust = {"allow_http": True, "allow_invalid_certificates": True}
        store = S3Store(s3.BUCKET, prefix="obstore", endpoint=server.endpoint, client_options=trust, **keys)
        seconds = (
            self._timed(lambda number: store.put(str(number), self._object(number), use_multipart=False)),
            self._timed(lambda number: len(store.get(str(number)).bytes())),
        )
        shutil.rmtree(Path(bucket_folder, s3.BUCKET, "obstore"))
        return seconds

    def _object(self, number):
        return memoryview(self.data[number % len(self.data)])[: self.sizes[number]]

    def _timed(self, move):
        began = time.perf_counter()
        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(move, range(len(self.sizes))))
        return time.perf_counter() - began
