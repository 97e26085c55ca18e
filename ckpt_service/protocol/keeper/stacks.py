"""Reading the stacks that `faulthandler` has written, and telling from them where a training thread is."""

import re
import zlib
from typing import NamedTuple

from ckpt_service.protocol.messages.hangs import Look, Place

_THREAD = re.compile(r"(?:Current thread|Thread) 0x([0-9a-f]+)")
_FRAME = re.compile(r'  File "(.*)", line (\S+) in (.*)')
_LIBRARY = re.compile(r".*/(?:site-packages|dist-packages|lib/python3\.\d+t?)/")
_COMPILERS = re.compile(r"/(?:torch/_dynamo/(?!eval_frame)|torch/_inductor/|triton/|torch/utils/cpp_extension)")
# Code that has been compiled is run through those packages too, by functions with other names.
_COMPILING = re.compile(r"compile(?!d)|autotune|build")
_DEBUGGERS = re.compile(r"/(?:bdb|pdb|pydevd)\.py$")
_INNERMOST_SHOWN = 8
_OWN_SHOWN = 6
_MAX_FRAME_CHARS = 140


class Frame(NamedTuple):
    path: str
    line: str
    function: str

    @property
    def is_own(self) -> bool:
        """Whether it is the program's, and no library's."""
        return not (_LIBRARY.match(self.path) or self.path.startswith("<frozen"))

    def __str__(self) -> str:
        return f"{_LIBRARY.sub('', self.path)}:{self.line} in {self.function}"[-_MAX_FRAME_CHARS:]


def parse(dump: str) -> dict[int, list[Frame]]:
    """Give each thread's frames, innermost first. Of several dumps, the last counts."""
    threads: dict[int, list[Frame]] = {}
    frames: list[Frame] = []
    for line in dump.splitlines():
        if header := _THREAD.match(line):
            frames = []
            threads[int(header[1], 16)] = frames
        elif frame := _FRAME.match(line):
            frames.append(Frame(*frame.groups()))
    return threads


def with_stack(look: Look, threads: dict[int, list[Frame]], training_thread: int) -> Look:
    frames = threads.get(training_thread, [])
    if not frames:
        return look._replace(place=Place.OUTSIDE)
    outer = [frame for frame in frames[_INNERMOST_SHOWN:] if frame.is_own]
    shown = frames[:_INNERMOST_SHOWN] + outer[:_OWN_SHOWN]
    place = _place_of(frames)
    if place is Place.PROGRAM and _awaits_rows(frames, threads):
        place = Place.DATASET
    # A backward pass is compiled on autograd's thread.
    if place is Place.PROGRAM and any(_is_compiling(frame) for other in threads.values() for frame in other):
        place = Place.COMPILER
    return look._replace(
        place=place,
        frames=tuple(map(str, shown)),
        own_frame=str(next((frame for frame in frames if frame.is_own), frames[0])),
        digest=zlib.crc32("\n".join(map(str, frames)).encode()),
    )


def _place_of(frames: list[Frame]) -> Place:
    if _is_outside(frames):
        return Place.OUTSIDE
    if any("/ckpt_service/rank/" in frame.path for frame in frames):
        return Place.CHECKPOINTER
    if "/torch/distributed/" in frames[0].path or any(map(_is_collective, frames)):
        return Place.COLLECTIVE
    if _COMPILERS.search(frames[0].path):  # a dump has only the innermost 100 frames
        return Place.COMPILER
    return Place.PROGRAM


def _awaits_rows(frames: list[Frame], threads: dict[int, list[Frame]]) -> bool:
    """Another thread fetches a shard's rows. If none waits for any, it is the `collate_fn` that is slow."""
    is_in_shard = any(frame.path.endswith("/actors/data/shard.py") for frame in frames)
    everywhere = (frame for other in threads.values() for frame in other)
    return is_in_shard and any(frame.path.endswith("/actors/data/hand.py") for frame in everywhere)


def _is_outside(frames: list[Frame]) -> bool:
    has_ended = frames[-1].path.endswith("/threading.py") and frames[-1].function == "_shutdown"
    is_in_notebook = any("/ipykernel/" in frame.path for frame in frames)
    is_between_cells = is_in_notebook and all(frame.function != "run_code" for frame in frames)
    return has_ended or is_between_cells or any(_DEBUGGERS.search(frame.path) for frame in frames)


def _is_collective(frame: Frame) -> bool:
    if "/ray/train/" in frame.path:
        return frame.function in ("report", "barrier", "broadcast_from_rank_zero")
    return frame.path.endswith("/torch/distributed/distributed_c10d.py")


def _is_compiling(frame: Frame) -> bool:
    return bool(_COMPILERS.search(frame.path) and _COMPILING.search(frame.function))
