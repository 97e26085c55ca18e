"""Keeping a loader's workers through a signal to the whole job, since the death of one would raise in the last step.

A worker ignores the signals for as long as a job is open in its parent. One that is forked inherits all that it needs
for that. One that is started by spawn or by a fork server is sent it, and begins with the signals blocked, since its
imports take seconds. The program's own processes stay as they are. This touches private parts of torch and Python.
"""

import functools
import mmap
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from multiprocessing import context, forkserver, resource_tracker, util
from typing import Any

_HANDLING = "torch.utils.data._utils.signal_handling"
_LOOP_MODULES = ("torch.utils.data._utils.worker", "torchdata.stateful_dataloader.worker")


class _Shelter:
    """What this process gives its workers."""

    def __init__(self) -> None:
        self.numbers: frozenset[int] = frozenset()
        self.is_open = mmap.mmap(-1, 1)  # whether any job is, for forks to read
        self._is_open_to_send: Any = None  # the same for the others. It needs /dev/shm, as they do
        self._servers: dict[frozenset[int], forkserver.ForkServer] = {}
        self._ending: util.Finalize | None = None
        self._lock = threading.RLock()  # a signal's handler may take it too

    def cover(self, numbers: Collection[int]) -> None:
        with self._lock:
            if self._ending is None:
                # A process that ends sends its workers SIGTERM and waits for them, perhaps before its job has closed.
                self._ending = util.Finalize(None, self.cover, [()], exitpriority=0)
            self.numbers = frozenset(numbers)
            self.is_open[0] = bool(numbers)
            if self._is_open_to_send is not None:
                self._is_open_to_send[0] = bool(numbers)

    def is_open_to_send(self) -> Any:
        with self._lock:
            if self._is_open_to_send is None:
                self._is_open_to_send = multiprocessing.RawArray("B", [self.is_open[0]])
            return self._is_open_to_send

    def server(self, numbers: frozenset[int]) -> forkserver.ForkServer:
        """Workers die with their fork server. The program's may have started, and its children need the signals."""
        server = self._servers.setdefault(numbers, forkserver.ForkServer())
        server.set_forkserver_preload(list(vars(forkserver)["_forkserver"]._preload_modules))
        return server


_shelter = _Shelter()
# The signals of the worker that this thread is starting.
_starting: ContextVar[frozenset[int]] = ContextVar("starting", default=frozenset())


def cover(numbers: Collection[int]) -> None:
    """Have the workers that start from now on outlast these signals, until this is called with none."""
    if numbers:
        _hook_starts()
    _shelter.cover(numbers)


@functools.cache
def _hook_starts() -> None:
    kinds: list[Any] = [context.SpawnProcess, context.ForkServerProcess]
    for kind in kinds:
        kind._Popen = staticmethod(functools.partial(_start, kind._Popen))
    vars(forkserver)["connect_to_new_process"] = functools.partial(_connect, forkserver.connect_to_new_process)
    vars(resource_tracker)["register"] = functools.partial(_register, resource_tracker.register)


def _register(register: Callable[[str, str], None], name: str, rtype: str) -> None:
    """A loader's first queue starts the process that tracks semaphores, which by itself outlasts only SIGTERM."""
    with _blocked(_shelter.numbers):
        register(name, rtype)


def _start(start: Callable[[Any], Any], process: Any) -> Any:
    numbers = _shelter.numbers
    loop = process._target
    if not numbers or getattr(loop, "__module__", None) not in _LOOP_MODULES:
        return start(process)
    process._target = functools.partial(_work, numbers, _shelter.is_open_to_send(), loop)
    resource_tracker.ensure_running()  # starting it would unblock SIGTERM
    with _blocked(numbers):
        return start(process)


@contextmanager
def _blocked(numbers: frozenset[int]) -> Iterator[None]:
    """Block signals for this thread and the processes that it starts. This process hears them on its other threads."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    token = _starting.set(numbers)
    try:
        yield
    finally:
        _starting.reset(token)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _connect(connect: Callable[[Any], tuple[int, int]], descriptors: Any) -> tuple[int, int]:
    if numbers := _starting.get():
        return _shelter.server(numbers).connect_to_new_process(descriptors)
    return connect(descriptors)


def _work(numbers: Collection[int], is_open: Any, loop: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    threading.Thread(target=_end_with_parent, name="ckpt-parent", daemon=True).start()
    _hook_handlers(numbers, is_open)
    loop(*args, **kwargs)


def _end_with_parent() -> None:
    """Torch would watch the fork server, which in turn waits for the workers."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(0)


def _hook_handlers(numbers: Collection[int], is_open: Any) -> None:
    if handling := sys.modules.get(_HANDLING):
        # Only a loader's worker calls this, as it starts.
        install = handling._set_worker_signal_handlers
        vars(handling)["_set_worker_signal_handlers"] = functools.partial(_outlast, numbers, is_open, install)


def _outlast(numbers: Collection[int], is_open: Any, install_handlers: Callable[[], None]) -> None:
    def handle(*_: object) -> None:
        if not is_open[0]:
            os._exit(0)  # as torch's handler does, when the parent ends its workers

    install_handlers()
    for number in numbers:
        signal.signal(number, handle)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


def _after_fork() -> None:
    global _shelter
    old = _shelter
    _shelter = _Shelter()
    if old.numbers:
        _hook_handlers(old.numbers, old.is_open)


os.register_at_fork(after_in_child=_after_fork)
