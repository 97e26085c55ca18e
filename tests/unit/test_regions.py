"""Resharding between drawn layouts, through the real planner, packer, format and reader, on simulated ranks."""

import asyncio
import itertools
import math
import uuid
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

from ckpt_service import CheckpointError
from ckpt_service.format.blocks import block_bytes_for
from ckpt_service.format.envelope import checksum_of
from ckpt_service.format.layout import Entry, Role
from ckpt_service.format.manifest import Kind
from ckpt_service.format.part import data_name, part_name
from ckpt_service.format.regions import Region, tile_exactly
from ckpt_service.protocol.messages.saving import Receipt, SaveRequest
from ckpt_service.state.pieces import Agreement, Changes, Description, Shard
from ckpt_service.state.restore_plan import Read
from ckpt_service.storage.run.checkpoint import Checkpoint
from ckpt_service.storage.run.run import Run
from ckpt_service.storage.stores.location import Location
from ckpt_service.transfer.restore.fetch import run_fetches
from ckpt_service.transfer.restore.plan import plan_fetches
from ckpt_service.transfer.save.boundary import Boundary
from ckpt_service.transfer.save.capture import Capture
from ckpt_service.transfer.save.catalog import Catalog
from ckpt_service.transfer.save.geometry import Geometry
from ckpt_service.transfer.save.stage import Stages
from tests.support.simulated import Simulated

NAME = ("model", "weight")


def cuts(draw, size, parts):
    """Uneven parts, some of them empty."""
    edges = [0, *sorted(draw(st.lists(st.integers(0, size), min_size=parts - 1, max_size=parts - 1))), size]
    return [(low, high - low) for low, high in itertools.pairwise(edges)]


@st.composite
def layouts(draw, shape, styles):
    """The region of each of 1 to 64 ranks."""
    style, budget = draw(st.sampled_from(styles)), draw(st.integers(1, 64))
    replicas = draw(st.sampled_from([count for count in (1, 1, 2, 3) if count <= budget]))
    budget //= replicas
    if style in ("flat", "permuted"):
        order = tuple(draw(st.permutations(range(len(shape))))) if style == "permuted" else ()
        return [Region.span(*cut, order) for cut in cuts(draw, math.prod(shape), budget)] * replicas
    per_dim = []
    for dim, size in enumerate(shape):
        parts = draw(st.integers(1, budget)) if style == "grid" else budget if dim == 0 else 1
        budget //= parts
        per_dim.append(cuts(draw, size, parts))
    boxes = itertools.product(*per_dim)
    return [Region(tuple(cut[0] for cut in box), tuple(cut[1] for cut in box)) for box in boxes] * replicas


def part_of(whole, region):
    if region.flat:
        ordered = whole.permute(region.order) if region.order else whole
        return ordered.flatten()[region.starts[0] : region.starts[0] + region.sizes[0]]
    return whole[tuple(slice(start, start + size) for start, size in zip(*region[:2], strict=True))]


class Objects:
    """Stands in for a keeper."""

    has_buffer = True

    def __init__(self, folder, rank):
        self.folder, self.rank, self.buffers = folder, rank, {}

    def open(self, parts):
        (self.part,) = parts.values()
        self.wanted = list(range(self.part.object_count))
        return self

    def take(self, numbers):
        self.buffers |= {number: torch.empty(self.part.size_of(number), dtype=torch.uint8) for number in numbers}
        return [self.buffers[number] for number in numbers]

    def filled(self, numbers):
        for number in numbers:
            self.folder.put(data_name(self.rank, number), self.buffers.pop(number).numpy().data)


async def save(location, whole, regions, kind, object_bytes):
    job, captures, receipts = await Simulated(location.url, len(regions)).open(), [], []
    for region in regions:
        description = Description(len(regions), {"model": Entry.MODULE})
        shard = Shard(tuple(whole.shape), region, part_of(whole, region))
        description.add(NAME, Role.PARAMETER, shard, Agreement.EXPECTED, Changes.IN_STEP)
        boundary = Boundary(description, Geometry(description, block_bytes_for(object_bytes)))
        captures.append(Capture(boundary, np.ones(1, bool), lambda: False, Catalog(), Stages(0)))
    tickets = await job.join(SaveRequest(1, kind), [capture.inventory() for capture in captures])
    for rank, ticket in enumerate(tickets):
        sink = Objects(Run(location.open()).folder_of(ticket.attempt), rank)
        staged = captures[rank].copy(ticket, SimpleNamespace(buffer_bytes=object_bytes), sink.open, lambda: None)
        sink.folder.put(part_name(rank), sealed := sink.part.encode())
        receipts.append(Receipt(checksum_of(sealed), sink.part.stream_bytes, staged.digests))
    return await job.commit(tickets, receipts)


def reshard(shape, saved, wanted, kind, object_bytes):
    """Restore every rank, check each element, and yield what each has read and needed."""
    whole = torch.arange(math.prod(shape), dtype=torch.int32).view(shape)
    location = Location.of(f"memory://{uuid.uuid4().hex}")
    info = asyncio.run(save(location, whole, saved, kind, object_bytes))
    assert info.nbytes == (whole.nbytes if kind is Kind.SHARDED else sum(4 * region.numel for region in saved))
    for rank, region in enumerate(wanted):
        target = torch.full(region.sizes, -1, dtype=torch.int32)
        checkpoint = Checkpoint(location.beside(info.path).open(), rank, len(wanted))
        fetches = plan_fetches(checkpoint, [Read(NAME, Shard(shape, region, target))])
        run_fetches(fetches)
        assert torch.equal(target, part_of(whole, region))
        # All were written, and with no more writes than elements.
        assert sum(copy.target.nbytes for fetch in fetches for copy in fetch.copies) == target.nbytes
        yield fetches, target.nbytes
    fsspec.filesystem("memory").rm(location.url, recursive=True)


@pytest.mark.sweep("40")
@pytest.mark.parametrize("examples", [40, 200])
def test_every_element_is_restored_exactly_once(examples):
    @settings(derandomize=True, deadline=None, max_examples=examples)
    @given(st.data(), st.lists(st.integers(0, 9), max_size=4).map(tuple), st.sampled_from(Kind))
    def check(data, shape, kind):
        saved, wanted = (data.draw(layouts(shape, ["rows", "grid", "flat", "permuted"])) for _ in range(2))
        assert len(list(reshard(shape, saved, wanted, kind, 256))) == len(wanted)

    check()


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.data(), st.tuples(st.integers(1500, 4000), st.integers(3, 40), st.integers(30, 80)), st.sampled_from(Kind))
def test_rows_and_flat_ranges_read_little_more_than_they_need(data, shape, kind):
    saved, wanted = (data.draw(layouts(shape, ["rows", "flat"])) for _ in range(2))
    for fetches, needed in reshard(shape, saved, wanted, kind, 1 << 20):
        rounding = sum(2 * stream.block_bytes for stream in {fetch.stream for fetch in fetches})
        assert sum(fetch.end - fetch.start for fetch in fetches) <= 1.1 * needed + rounding


def test_large_strided_pieces_are_cut_into_requests():
    shape = (3, 2200, 1000)
    columns = [Region((0, 0, start), (3, 2200, size)) for start, size in ((0, 900), (900, 100))]
    for saved, wanted in itertools.permutations([columns, [Region.span(0, math.prod(shape), (2, 0, 1))]]):
        for fetches, _ in reshard(shape, saved, wanted, Kind.SHARDED, 64 << 20):
            assert max(fetch.end - fetch.start for fetch in fetches) <= 16 << 20


@pytest.mark.parametrize(("windows", "longest"), [(16, 1), (128, 2)])
def test_requests_grow_only_when_there_are_enough_for_every_thread(monkeypatch, windows, longest):
    monkeypatch.setattr("ckpt_service.transfer.restore.plan.FETCH_BYTES", window := 256 << 10)
    whole = [Region.whole(shape := (windows, window // 4))]
    ((fetches, _),) = reshard(shape, whole, whole, Kind.SHARDED, 4 * window)
    assert {fetch.end - fetch.start for fetch in fetches} == {longest * window}


@pytest.mark.parametrize(
    "spans", [[(0, 3), (4, 4)], [(0, 5), (4, 4)], [(0, 5), (4, 3)]], ids=["gap", "overlap", "both"]
)
def test_pieces_that_do_not_make_a_tensor_are_not_saved(spans):
    with pytest.raises(CheckpointError, match=r"model.weight: the pieces on ranks 0, 1 do not make up"):
        list(reshard((8,), [Region.span(*span) for span in spans], [], Kind.SHARDED, 256))


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 2), st.integers(1, 2), st.integers(1, 3)), max_size=4))
def test_the_tiling_check_agrees_with_counting(boxes):
    counts = np.zeros((4, 6), int)
    for row, column, height, width in boxes:
        counts[row : row + height, column : column + width] += 1
    rows = np.array(boxes, np.int64).reshape(-1, 4)
    expected = (counts[:2, :3] == 1).all() and counts.sum() == 6
    assert tile_exactly(rows[:, :2], rows[:, 2:], Region.whole((2, 3))) == expected
