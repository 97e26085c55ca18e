"""Looking at a live job, and asking it to save, restore or stop, from another process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

import ray

from ckpt_service.actors import cluster, discovery, names
from ckpt_service.actors.rpc import GoneError, Remote
from ckpt_service.errors import CheckpointError, ServiceError
from ckpt_service.format.manifest import Kind
from ckpt_service.options import SourceLike, as_source, seconds, whole_number
from ckpt_service.results import CheckpointInfo, Restored, RunStatus
from ckpt_service.storage.location import Location

_STATUS_S = 15.0


class RunClient:
    """Requests are served in the order in which they arrive, each at a step boundary that all ranks agree on.

    A process that is not on a Ray cluster joins the job's for each call, or for the whole of a `with` block.
    """

    def __init__(self, url: str | os.PathLike[str], *, timeout_s: float = 600) -> None:
        self.url = Location.of(url).url
        self._timeout_s = seconds("timeout_s", timeout_s)
        self._stays = False
        self._lease: cluster.Lease | None = None

    def status(self) -> RunStatus:
        with self._job() as (_, status):
            return status

    def save(self, *, kind: str | None = None) -> CheckpointInfo:
        """Returns once the checkpoint is committed. By default it is of the kind that the job's schedule makes."""
        return self._request("request_save", None if kind is None else Kind.parse(kind))

    def restore(self, source: SourceLike | None = None, *, step: int | None = None) -> Restored:
        """Take the job to `source`, or else to its checkpoint of `step`, or else to its latest checkpoint.

        If that is refused before anything is written, the job trains on.
        """
        if source is not None:
            # The job has another working folder, and credentials of its own.
            source = as_source(source)
            source = replace(source, path=Location.of(source.path).target_url)
        return self._request("request_restore", source, None if step is None else whole_number("step", step, 0))

    def stop(self) -> CheckpointInfo:
        """Make a final save, after which `should_stop` is true. If the save fails, the job trains on."""
        try:
            return self._request("request_stop")
        finally:
            self._disconnect()

    def __enter__(self) -> Self:
        self._stays = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._stays = False
        self._disconnect()

    def _request(self, method: str, *args: Any) -> Any:
        with self._job() as (coordinator, _):
            try:
                return coordinator.call(method, *args, self._timeout_s)
            except GoneError:
                raise ServiceError("the job ended, or its coordinator died, before it answered") from None
            except ServiceError as error:
                if str(error).startswith(coordinator.title):
                    raise ServiceError(f"{error}. It may yet act, at its next call to step()") from None
                raise

    @contextmanager
    def _job(self) -> Iterator[tuple[Remote, RunStatus]]:
        try:
            yield self._find()
        finally:
            if not self._stays:
                self._disconnect()

    def _find(self) -> tuple[Remote, RunStatus]:
        if self._lease and (found := self._newest()):
            return found
        self._disconnect()
        local, running = discovery.addresses(self.url), cluster.running_address()
        for address in [running] if ray.is_initialized() else dict.fromkeys([*local, running]):
            if address:
                self._lease = cluster.Lease(address)
                if found := self._newest():
                    return found
                self._disconnect()
        if elsewhere := [address for address in local if address != running and ray.is_initialized()]:
            raise CheckpointError(
                f"the job on {self.url} uses Ray at {elsewhere[0]}, and this process that at {running}"
            )
        where = (
            f"on this host or on the Ray cluster at {running}"
            if running
            else "on this host, and RAY_ADDRESS is not set"
        )
        raise CheckpointError(f"no live job has the run {self.url} {where}")

    def _newest(self) -> tuple[Remote, RunStatus] | None:
        """An older job may not yet have noticed that it was replaced."""
        found = []
        for name in names.live(names.coordinators(self.url)):
            with suppress(GoneError):
                coordinator = Remote.find(name, "the job", self._timeout_s)
                status: RunStatus = coordinator.result(coordinator.send("status"), _STATUS_S)
                if status.state != "ended":
                    found.append((coordinator, status))
        return max(found, key=lambda item: item[1].epoch, default=None)

    def _disconnect(self) -> None:
        # Ray kills a process that is still connected when its cluster stops.
        lease, self._lease = self._lease, None
        if lease:
            lease.release()


def connect(url: str | os.PathLike[str], *, timeout_s: float = 600) -> RunClient:
    """Find the live job on the run at `url`, or raise. It needs Ray's token, and no access to storage."""
    client = RunClient(url, timeout_s=timeout_s)
    client.status()
    return client
