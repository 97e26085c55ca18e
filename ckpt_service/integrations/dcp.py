"""The functions of `torch.distributed.checkpoint`, in our format.

Each path is a run that keeps one checkpoint, so the one that is there stays until a good replacement is committed.
The services of a process group start at its first save, and then serve every path until the process ends.
"""

import functools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import checkpoint as stock
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.metadata import StorageMeta, TensorProperties
from torch.distributed.checkpoint.state_dict_saver import AsyncSaveResponse
from torch.distributed.checkpoint.stateful import Stateful

from ckpt_service.errors import CheckpointError, as_checkpoint_error
from ckpt_service.integrations import plugin
from ckpt_service.interop.formats.dcp import METADATA
from ckpt_service.interop.matching.flat import StateDictFiller
from ckpt_service.options import Keep, Schedule
from ckpt_service.rank.connections.mailbox import ALONE, Group, group_size, on_all_ranks
from ckpt_service.rank.handle import RankHandle
from ckpt_service.rank.saving.save_job import SaveJob
from ckpt_service.rank.saving.states import Notice, SaveState
from ckpt_service.source import Source, SourceLike, as_source
from ckpt_service.state.deepspeed.kinds import refuse_stray
from ckpt_service.state.merged import Merged, places
from ckpt_service.storage.run import Run, drop_in
from ckpt_service.storage.run.reading import reading
from ckpt_service.storage.stores import Location

__all__ = ["async_save", "load", "save"]

log = logging.getLogger("ckpt_service")

_Form = tuple[torch.dtype, torch.Size] | None  # of a tensor

_WRITERS = stock.FileSystemWriter, FsspecWriter
_READERS = stock.FileSystemReader, FsspecReader, stock.HuggingFaceStorageReader
# Ranks may reach a save as far apart as they may reach a collective.
_JOIN_TIMEOUT_S = 600
# How long the error of a save may wait for its remains to go. Storage or the coordinator may be what has failed.
_CLEARING_S = 10.0


def save(
    state_dict: Mapping[str, Any],
    storage_writer: stock.StorageWriter | None = None,
    *,
    checkpoint_id: str | os.PathLike[str] | None = None,
    planner: stock.SavePlanner | None = None,
    process_group: dist.ProcessGroup | None = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> stock.Metadata:
    """Save a state dict on all ranks, and return once it is committed. It replaces what an earlier save put there.

    Args:
        state_dict: Tensors, DTensors and plain data in nested dicts and lists, and `Stateful` objects at the top.
        storage_writer: A `FileSystemWriter` or an `FsspecWriter`, which gives the path and `overwrite`.
        checkpoint_id: A path or an fsspec URL.
        planner: Only a `DefaultSavePlanner`, which changes nothing.
        process_group: The ranks that save together. By default, all.
        no_dist: Save from this process alone.
        use_collectives: Has no effect, since no save makes a collective.
    """
    with _as_dcp_error():
        group = _group(process_group, no_dist)
        saving = _Saving(state_dict, checkpoint_id, storage_writer, planner, group, is_late=False)
        saving.job.wait()
        saving.on_heard()
        return saving.conclude()


def async_save(
    state_dict: Mapping[str, Any],
    *,
    checkpoint_id: str | os.PathLike[str] | None = None,
    storage_writer: stock.StorageWriter | None = None,
    planner: stock.SavePlanner | None = None,
    process_group: dist.ProcessGroup | None = None,
    async_checkpointer_type: Any = None,
    async_stager: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
) -> Future[stock.Metadata] | AsyncSaveResponse:
    """Start a save, and return a future once the tensors may change. It first waits for the save before.

    With an `async_stager` that stages in the background, it returns an `AsyncSaveResponse` at once, and the tensors
    are copied until the next optimizer step. `async_checkpointer_type` has no effect. The rest is as for `save`.
    """
    is_late = bool(getattr(getattr(async_stager, "_config", None), "use_async_staging", False))
    with _as_dcp_error():
        saving = _Saving(state_dict, checkpoint_id, storage_writer, planner, _group(process_group, no_dist), is_late)
    job = saving.job
    uploaded = _Outcome(job, SaveState.UPLOADING, saving.conclude, job.wait, saving.on_heard)
    if not is_late:
        return uploaded

    def check_staged() -> None:
        if job.error:
            raise as_checkpoint_error(job.error)

    staged = _Outcome(job, SaveState.COPYING, check_staged, job.wait_until_copied, lambda: None)
    return AsyncSaveResponse(staged, uploaded)


def load(
    state_dict: dict[str, Any],
    storage_reader: stock.StorageReader | None = None,
    *,
    checkpoint_id: SourceLike | None = None,
    planner: stock.LoadPlanner | None = None,
    process_group: dist.ProcessGroup | None = None,
    no_dist: bool = False,
) -> None:
    """Fill a state dict in place, on any layout, from a checkpoint of ours or of DCP's. It starts no service.

    Args:
        state_dict: What to load, which may be a part of what was saved.
        storage_reader: A `FileSystemReader`, an `FsspecReader` or a `HuggingFaceStorageReader`, which gives the path.
        checkpoint_id: A path or an fsspec URL. A `Source` can give `storage_options` and `trust_pickle` too.
        planner: Only a `DefaultLoadPlanner`, for its `allow_partial_load`.
        process_group: The ranks that load together, and all succeed or fail. By default, all.
        no_dist: Load in this process alone.
    """
    with _as_dcp_error():
        _require_stock("planner", planner, stock.DefaultLoadPlanner)
        source = _source(checkpoint_id, storage_reader, _READERS)
        group = _group(process_group, no_dist)
    for service in _services:
        service.rank.settle()
    tree = _state_dicts(state_dict)
    loads = list[StateDictFiller]()
    size = group_size(group)
    rank = 0
    if size > 1:
        rank = dist.get_rank(process_group)

    def check() -> str:
        candidate = stack.enter_context(reading(source, None))
        loads.append(StateDictFiller(candidate, tree, rank, size, getattr(planner, "allow_partial_load", False)))
        return loads[0].path

    with _as_dcp_error(), ExitStack() as stack:
        on_all_ranks(group, "load", check)
        on_all_ranks(group, "end the load", lambda: loads[0].write())
    if rank == 0:
        for note in loads[0].notes:
            log.warning("load: %s", note)
    for key, item in tree.items():
        if isinstance(state_dict[key], Stateful):
            state_dict[key].load_state_dict(item)
        else:
            state_dict[key] = item


def __getattr__(name: str) -> Any:
    """Offer DCP's classes too, so that `dcp.FileSystemWriter` and the like work after the import is changed."""
    found = getattr(stock, name, None)
    if isinstance(found, type):
        return found
    raise AttributeError(
        f"{__name__} has no {name}. It has save, async_save, load and the classes of torch.distributed.checkpoint, "
        "whose other functions do not know our format"
    )


class _Service:
    """The rank of one process group."""

    def __init__(self, group: Any, location: Location, state: dict[str, Any]) -> None:
        self.group: Callable[[], Any] = lambda: ALONE
        if group is not ALONE:
            self.group = weakref.ref(group)
        self.state = state
        options = {
            "schedule": Schedule(),
            "keep": Keep(last=1),
            "signals": (),
            "storage_options": location.options,
            "process_group": group,
            "join_timeout_s": _JOIN_TIMEOUT_S,
        }
        self.rank: RankHandle = plugin.open_rank(location.target_url, state, options, is_drop_in=True)


_services: list[_Service] = []


class _Saving:
    """One call's save, from its start."""

    def __init__(
        self, state_dict: Mapping[str, Any], checkpoint_id: Any, writer: Any, planner: Any, group: Group, is_late: bool
    ) -> None:
        _require_stock("planner", planner, stock.DefaultSavePlanner)
        source = _source(checkpoint_id, writer, _WRITERS)
        location = Location.of(source.path, source.storage_options)
        self._location = location
        overwrite = getattr(writer, "overwrite", True)
        if not overwrite:
            on_all_ranks(group, "save", self._refuse_to_overwrite)
        tree = _state_dicts(state_dict)
        self._listed = {name: _form_of(container[key]) for name, (container, key, is_leaf) in places(tree) if is_leaf}
        # A state has at least one key.
        state = {str(key): Merged(item, is_late) for key, item in tree.items()} or {"nothing": Merged({})}
        self.service = _service(group, location, state)
        try:
            self.job: SaveJob = self.service.rank.save_to(location, overwrite)
        finally:
            self.service.state.clear()

    def on_heard(self) -> None:
        """Note that the program has had the outcome, so that a failure is not raised again as it ends."""
        self.job.notice = Notice.GIVEN

    def conclude(self) -> stock.Metadata:
        """Raise unless it was committed."""
        self._await_clearing()
        job = self.job
        if job.info is None:
            raise as_checkpoint_error(job.error or CheckpointError("the save was not made"))
        if self.service.rank.is_first and METADATA in self._location.open(is_known=True).names():
            _warn_of_stock(self._location.url)
        listed = {name: _metadata_of(form) for name, form in self._listed.items()}
        return stock.Metadata(listed, storage_meta=StorageMeta(self._location.url))

    def _await_clearing(self) -> None:
        """Wait until the folder changes no more, since the program may move or copy it next."""
        if self.job.error:
            self.job.await_clearing(_CLEARING_S)
        else:
            self.job.await_clearing()

    def _refuse_to_overwrite(self) -> None:
        for service in _services:
            service.rank.settle()
        run = Run(self._location.open())
        drop_in.await_other_saves(run, _JOIN_TIMEOUT_S)
        drop_in.require_no_checkpoint(run)


def _form_of(item: Any) -> _Form:
    if isinstance(item, Tensor):
        return item.dtype, item.size()
    return None


def _metadata_of(form: _Form) -> Any:
    if form is None:
        return stock.BytesStorageMetadata()
    dtype, size = form
    return stock.TensorStorageMetadata(TensorProperties(dtype), size, [])


@functools.cache
def _warn_of_stock(url: str) -> None:
    log.warning(
        "%s still has the older checkpoint that DCP wrote, which is the one that torch's own load would read. "
        "Its files are %s and *.distcp",
        url,
        METADATA,
    )


class _Outcome(Future[Any]):
    """Has what `conclude` gives, once `job` is past `state`. Whoever waits for it calls `hurry` with the timeout.

    `on_heard` is called when the program has been given it.
    """

    def __init__(
        self,
        job: SaveJob,
        state: SaveState,
        conclude: Callable[[], Any],
        hurry: Callable[[float | None], object],
        on_heard: Callable[[], None],
    ) -> None:
        super().__init__()
        self._hurry = hurry
        self._on_heard = on_heard
        self.set_running_or_notify_cancel()

        def see_through() -> None:
            job.wait_past(state)
            try:
                with _as_dcp_error():
                    self.set_result(conclude())
            except Exception as error:
                self.set_exception(error)

        threading.Thread(target=see_through, name="ckpt-dcp").start()

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if timeout is None:
            self._hurry(None)
        else:
            self._hurry(0)
        error = super().exception(timeout)
        self._on_heard()
        return error


class _Failure(CheckpointError, stock.CheckpointException):
    """What the functions raise, so that code which catches DCP's error or ours goes on working."""

    def __init__(self, message: str) -> None:
        stock.CheckpointException.__init__(self, message, {})
        self.args = (message,)

    __str__ = Exception.__str__


@contextmanager
def _as_dcp_error() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise _Failure(str(error)) from error.__cause__


def _service(group: Group, location: Location, state: dict[str, Any]) -> _Service:
    """Find the service of a group, or start it, and give it `state`."""
    for stale in [service for service in _services if service.group() is None]:
        _services.remove(stale)
        with suppress(CheckpointError):
            stale.rank.close(failing=True)
    group = group or dist.group.WORLD
    service = next((one for one in _services if one.group() is group), None)
    if service is None:
        # Starting takes the path's run over. For later saves, the coordinator looks before it does.
        on_all_ranks(group, "save", lambda: drop_in.require_no_other_run(Run(location.open())))
        service = _Service(group, location, dict(state))
        _services.append(service)
    service.rank.settle()
    service.state.update(state)
    return service


def _group(process_group: dist.ProcessGroup | None, no_dist: bool) -> Group:
    if no_dist or not dist.is_initialized():
        return ALONE
    return process_group


def _source(checkpoint_id: SourceLike | None, storage: Any, kinds: tuple[type, ...]) -> Source:
    _require_stock("storage", storage, *kinds)
    if getattr(getattr(storage, "transforms", None), "extensions", None):
        raise CheckpointError("a writer's stream transforms, such as compression or encryption, would not be applied")
    path = checkpoint_id or (storage and storage.checkpoint_id)
    if not path:
        raise CheckpointError("give a checkpoint_id, or a FileSystemWriter or FileSystemReader that has a path")
    options = getattr(getattr(getattr(storage, "fs", None), "fs", None), "storage_options", None)
    if options and not isinstance(path, Source):
        return Source(path, storage_options=options)
    if isinstance(path, Source) and (path.average or path.resize or path.hyperparameters):
        raise CheckpointError(
            "DCP's functions take a checkpoint as it is. For average, resize or hyperparameters, give the Source to "
            "a Checkpointer or to ckpt_service.load"
        )
    return as_source(path)


def _require_stock(what: str, given: object, *kinds: type) -> None:
    if given is not None and type(given) not in kinds:
        raise CheckpointError(
            f"a {type(given).__name__} cannot be the {what} here, since its code would not run. Use "
            f"{' or '.join(kind.__name__ for kind in kinds)}, or torch.distributed.checkpoint for this call"
        )


def _state_dicts(state_dict: Mapping[Any, Any]) -> dict[Any, Any]:
    """Ask the objects in one order on all ranks, since they may make collectives."""
    for key, item in state_dict.items():
        refuse_stray(key, item)
    tree = {}
    for key in sorted(state_dict, key=str):
        item = state_dict[key]
        if isinstance(item, Stateful):
            item = item.state_dict()
        tree[key] = item
    return tree
