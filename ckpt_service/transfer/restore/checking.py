"""Checking stored bytes where they have landed, which spares the host a pass over them."""

from collections.abc import Sequence

import numpy as np
import torch

from ckpt_service.storage.run.checkpoint import RankStream
from ckpt_service.transfer.gpu.cuda import Queue
from ckpt_service.transfer.gpu.kernels import Kernels, Placed, as_hashes, upload
from ckpt_service.transfer.restore.plan import Fetch


def landing_device(fetch: Fetch) -> torch.device | None:
    """Give the device of a fetch's targets, if there is one and each of them takes whole blocks as they are stored."""
    stream = fetch.stream
    devices = {copy.target.device for copy in fetch.copies}
    if not (isinstance(stream, RankStream) and stream.part.version > 1 and len(devices) == 1):
        return None
    edges = [edge for copy in fetch.copies for edge in (copy.start, copy.end)]
    is_whole = stream.part.blocks[stream.part.blocks.searchsorted(edges)].tolist() == edges
    if is_whole and all(copy.is_bytes for copy in fetch.copies):
        return devices.pop()
    return None


def unsound_on_gpu(fetches: Sequence[Fetch], device: torch.device, kernels: Kernels) -> list[Fetch]:
    """Hash the targets of fetches that have landed on `device`, and pick those that must be read again."""
    streams: dict[RankStream, list[tuple[int, int, int, int]]] = {}
    for number, fetch in enumerate(fetches):
        assert isinstance(fetch.stream, RankStream)
        rows = ((copy.start, copy.end, copy.target.data_ptr(), number) for copy in fetch.copies)
        streams.setdefault(fetch.stream, []).extend(rows)
    unsound: set[int] = set()
    with torch.cuda.device(device):
        for stream, copies in streams.items():
            starts, ends, addresses, numbers = np.array(copies, np.int64).T
            edges = stream.part.blocks
            firsts = edges.searchsorted(starts)
            counts = edges.searchsorted(ends) - firsts
            owners = np.repeat(np.arange(len(counts)), counts)
            blocks = np.arange(len(owners)) + (firsts + counts - counts.cumsum())[owners]
            table = upload(device, owners, edges[blocks] - starts[owners], edges[blocks + 1] - edges[blocks])
            placed = Placed(table, addresses)
            found = torch.empty(len(blocks), dtype=torch.int64, device=device)
            kernels.hash(Queue(torch.cuda.current_stream()), placed, found)
            is_sound = as_hashes(found.cpu()) == stream.part.checksums[blocks]
            stream.was_read[blocks[is_sound]] = True
            unsound.update(numbers[owners[~is_sound]].tolist())
    return [fetches[number] for number in sorted(unsound)]
