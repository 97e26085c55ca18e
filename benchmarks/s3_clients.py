"""S3 clients by turns, against MinIO with and without TLS: uploads from our buffers, and ranged reads into them."""

import argparse
import json
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import obstore.store
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from ckpt_service.storage.stores import THREADS, Location
from tests.support.stores import s3

OBJECT_BYTES = 64 << 20
RANGE_BYTES = 32 << 20
# What a client that reads into memory of its own is asked for at a time. It stays in the CPU's cache.
CHUNK_BYTES = 1 << 20


class Ours:
    """Its uploads carry a CRC32."""

    def __init__(self, server):
        self.store = Location.of(f"s3://{s3.BUCKET}", server.options).open().store

    def put(self, key, data):
        self.store.put(f"{s3.BUCKET}/{key}", data)

    def read(self, key, start, into):
        return self.store.read_into(f"{s3.BUCKET}/{key}", start, into)


class Botocore(Ours):
    """Reads through botocore's own `readinto`."""

    def read(self, key, start, into):
        wanted = f"bytes={start}-{start + len(into) - 1}"
        body = self.store.client.call("get_object", Bucket=s3.BUCKET, Key=key, Range=wanted)["Body"]
        filled = 0
        while filled < len(into) and (count := body.readinto(into[filled : filled + CHUNK_BYTES])):
            filled += count
        return filled


class Obstore:
    """Its uploads carry no checksum."""

    def __init__(self, server):
        keys = {"access_key_id": s3.KEY, "secret_access_key": s3.SECRET, "unsigned_payload": True}
        trust = {"allow_http": True, "allow_invalid_certificates": True}
        self.store = obstore.store.S3Store(s3.BUCKET, endpoint=server.endpoint, client_options=trust, **keys)

    def put(self, key, data):
        self.store.put(key, data, use_multipart=False)

    def read(self, key, start, into):
        target = np.frombuffer(into, np.uint8)  # numpy copies without the GIL
        filled = 0
        for chunk in self.store.get(key, options={"range": (start, start + len(into))}).stream(CHUNK_BYTES):
            target[filled : filled + len(chunk)] = np.frombuffer(chunk, np.uint8)
            filled += len(chunk)
        return filled


CLIENTS = [Ours, Botocore, Obstore]


def measure(work, count, nbytes):
    """Do `count` pieces of work, of `nbytes` each. Returns GB/s, the CPU's seconds a GB, and the MB that were added."""
    process = psutil.Process()
    samples = [process.memory_info().rss]
    over = threading.Event()

    def sample():
        while not over.wait(0.02):
            samples.append(process.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    began = time.perf_counter()
    cpu_began = time.process_time()
    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(work, range(count)))
    over.set()
    gigabytes = count * nbytes / 1e9
    rate = gigabytes / (time.perf_counter() - began)
    return rate, (time.process_time() - cpu_began) / gigabytes, (max(samples) - samples[0]) / 1e6


def take_turn(client, data, buffers):
    """Upload enough objects to fill the buffers, and read them back."""

    def read(number):
        key, start = divmod(number * RANGE_BYTES, OBJECT_BYTES)
        assert client.read(str(key), start, buffers[number]) == RANGE_BYTES

    objects = len(buffers) * RANGE_BYTES // OBJECT_BYTES
    yield "upload", measure(lambda key: client.put(str(key), data), objects, OBJECT_BYTES)
    yield "read", measure(read, len(buffers), RANGE_BYTES)


def compare(server, repeats):
    data = memoryview(np.random.default_rng(0).bytes(OBJECT_BYTES))
    buffers = [np.ones(RANGE_BYTES, np.uint8).data for _ in range(THREADS)]
    clients = [kind(server) for kind in CLIENTS]
    turns = {}
    for _ in range(repeats):
        for client in clients:
            for action, figures in take_turn(client, data, buffers):
                turns.setdefault((action, type(client).__name__), []).append(figures)
    for (action, name), rows in sorted(turns.items()):
        rates, cpu_s, added = zip(*rows, strict=True)
        figures = {"GB/s": statistics.median(rates), "cpu_s/GB": statistics.median(cpu_s), "added_MB": max(added)}
        rounded = {key: round(value, 2) for key, value in figures.items()}
        print(json.dumps({"tls": bool(server.certificate), "action": action, "client": name, **rounded}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--ram", default="/dev/shm", help="a folder on a RAM disk, for MinIO's data")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as keys:
        for certificates in (None, keys):
            with (
                tempfile.TemporaryDirectory(dir=args.ram) as folder,
                s3.serve(folder, certificates=certificates) as server,
            ):
                compare(server, args.repeats)


if __name__ == "__main__":
    main()
