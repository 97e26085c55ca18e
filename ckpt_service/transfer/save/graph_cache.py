"""The CUDA graphs that send a batch of objects to the host. They are built once, and replayed at each save."""

import functools
import itertools
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ckpt_service.transfer.gpu.graph import Graph
from ckpt_service.transfer.gpu.kernels import Placed, kernels_for
from ckpt_service.transfer.save.copy_plan import CopyPlan, Segment

# A small copy of the training's, as for `loss.item()`, waits for at most this much of ours.
SLICE_BYTES = 16 << 20
# Snapshots take turns in up to three sets of buffers, and each set has its own graphs.
_BUFFER_SETS = 3
_FEW_OBJECTS = 8  # a batch seldom has fewer

Segments = list[tuple[int, Segment]]  # each with the number of its object


class GraphSequence(NamedTuple):
    """A step is a graph, or else segments whose strided pieces torch must put in place."""

    steps: list[Graph | Segments]
    direct: list[int]  # the pieces that its kernels read
    blocks: list[range]  # those that they hash


class GraphCache:
    """The graphs of one plan on one GPU, where object `i` is gathered at `addresses[i]`. Objects take turns in `slots`.

    The `reserved` ones have places of their own. The graphs read the pieces wherever `sources` then says that they are,
    and leave the checksums of the stream's blocks in `found`.
    """

    def __init__(
        self, device: torch.device, plan: CopyPlan, addresses: list[int], slots: int, reserved: Collection[int]
    ) -> None:
        kernels = kernels_for(device)
        assert kernels
        self._kernels = kernels
        self._device = device
        self._plan = plan
        self._addresses = addresses
        self._slots = slots
        self._reserved = reserved
        in_pieces, in_objects = plan.tables_on(device)
        self.sources = Placed(in_pieces, np.zeros_like(plan.geometry.sizes))
        self._targets = Placed(in_objects, np.array(addresses))
        self.found = torch.empty(len(in_pieces) + 1, dtype=torch.int64, device=device)
        self._unused = self.found.data_ptr() + 8 * len(in_pieces)
        self._sending: dict[Hashable, GraphSequence] = {}  # the last to be used comes last
        self._limit = _BUFFER_SETS * (len(addresses) // _FEW_OBJECTS + 3)

    @functools.cached_property
    def setting_aside(self) -> GraphSequence:
        """Gathers the objects that have a place in the reserve."""
        sequence = GraphSequence([Graph(self._device)], [], [])
        self._gather(sequence, self._reserved)
        return sequence

    def sending(self, numbers: Sequence[int], buffers: Sequence[int], pinning: object) -> GraphSequence:
        """Give the sequence that gathers those objects that are not in the reserve, and copies all to `buffers`."""
        key = tuple(numbers), tuple(buffers), pinning
        sequence = self._sending.pop(key, None) or self._build(numbers, buffers)
        self._sending[key] = sequence
        if len(self._sending) > self._limit:
            del self._sending[next(iter(self._sending))]
        return sequence

    def _build(self, numbers: Sequence[int], buffers: Sequence[int]) -> GraphSequence:
        sequence = GraphSequence([Graph(self._device)], [], [])
        buffer_of = dict(zip(numbers, buffers, strict=True))
        # All slots are filled at once, since each kernel costs training more than its running time.
        for _, neighbours in itertools.groupby(numbers, lambda number: number // self._slots):
            staged = list(neighbours)
            graph = self._gather(sequence, [number for number in staged if number not in self._reserved])
            for number, segment in self._segments(staged):
                self._send(graph, self._addresses[number], buffer_of[number], segment)
        return sequence

    def _gather(self, sequence: GraphSequence, numbers: Iterable[int]) -> Graph:
        """Add the gathering of some objects to a sequence. Returns the graph that it now ends with."""
        segments = self._segments(numbers)
        if strided := [(number, one) for number, one in segments if len(one.direct) < len(one.pieces)]:
            sequence.steps.extend([strided, Graph(self._device)])
        graph = sequence.steps[-1]
        assert isinstance(graph, Graph)
        for blocks in _joined(segment.blocks for _, segment in segments):
            self._kernels.gather(graph, self.sources, self._targets, self.found, blocks)
            sequence.blocks.append(blocks)
        sequence.direct.extend(piece for _, segment in segments for piece in segment.direct)
        return graph

    def _send(self, graph: Graph, address: int, buffer: int, segment: Segment) -> None:
        for low in range(segment.low, segment.high, SLICE_BYTES):
            graph.copy(buffer + low, address + low, min(SLICE_BYTES, segment.high - low))
            # The copy engine serves no other stream until this one turns to another engine.
            graph.copy(self._unused, buffer + low, 1)

    def _segments(self, numbers: Iterable[int]) -> Segments:
        segments = self._plan.segments
        return [(number, one) for number in numbers for one in segments[number] if one.device == self._device]


def _joined(spans: Iterable[range]) -> list[range]:
    joined: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if joined and joined[-1].stop == span.start:
            joined[-1] = range(joined[-1].start, span.stop)
        else:
            joined.append(span)
    return joined
