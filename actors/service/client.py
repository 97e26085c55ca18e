"""Looking at a live job, and asking it to save, restore or stop, from another process."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Self

from ckpt_service.actors.runtime import discovery
from ckpt_service.actors.runtime.relayed import RelayedTransport, default_transport, is_on_ray
from ckpt_service.errors import GoneError, NoJobError, ServiceError
from ckpt_service.format import Kind
from ckpt_service.options import chosen_step, data_keys, seconds
from ckpt_service.protocol import MARGIN_S, Cluster, Host, Method, P, Peer, T, Transport, names
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.messages.commands import Action
from ckpt_service.protocol.network import answers
from ckpt_service.results import CheckpointInfo, Restored, RunStatus
from ckpt_service.source import SourceLike, as_source
from ckpt_service.storage.stores import Location

_STATUS_S = 15.0


class RunClient:
    """Talks to the live job on the run at `url`. `timeout_s` bounds each request.

    Requests are served in the order in which they arrive, each at a step boundary that all ranks agree on.
    A process that is not on a Ray cluster joins the job's for each call, or for the whole of a `with` block.
    """

    def __init__(self, url: str | os.PathLike[str], *, timeout_s: float = 600) -> None:
        self.url = Location.of(url).url
        self._timeout_s = seconds("timeout_s", timeout_s)
        self._stays = False
        self._transport: Transport | None = None

    def status(self) -> RunStatus:
        """Describe the job as it is now."""
        with self._job() as (_, status):
            return status

    def save(self, *, kind: str | None = None) -> CheckpointInfo:
        """Save, and return once that is committed. `kind` is by default that of the job's schedule."""
        wanted = None if kind is None else Kind.parse(kind)
        return self._request(Coordinator.request_save, Action.SAVE, wanted, self._timeout_s)

    def restore(
        self, source: SourceLike | None = None, *, step: int | str | None = None, skip_data: Iterable[str] = ()
    ) -> Restored:
        """Take the job to `source`, or else to its checkpoint of `step`, or else to its latest checkpoint.

        The state keys in `skip_data` go on from where they are. If the restore is refused before anything is written,
        the job trains on.
        """
        if source is not None:
            # The job has another working folder, and credentials of its own.
            source = as_source(source)
            source = replace(source, path=Location.of(source.path).target_url)
        return self._request(
            Coordinator.request_restore, source, chosen_step(step), data_keys(skip_data), self._timeout_s
        )

    def stop(self) -> CheckpointInfo:
        """Have the job make a final save, after which its `should_stop` is true. If the save fails, it trains on."""
        try:
            return self._request(Coordinator.request_save, Action.STOP, None, self._timeout_s)
        finally:
            self._disconnect()

    def _locate(self) -> tuple[Peer[Coordinator], Transport]:
        """Find the job for a follower, and stay on its cluster."""
        return self._find()[0], self._transport or default_transport()

    def __enter__(self) -> Self:
        self._stays = True
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stays = False
        self._disconnect()

    def _request(self, method: Method[Coordinator, P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        with self._job() as (coordinator, _):
            try:
                return coordinator.call(method, *args, **kwargs)
            except GoneError:
                raise ServiceError("the job ended, or its coordinator died, before it answered") from None

    @contextmanager
    def _job(self) -> Iterator[tuple[Peer[Coordinator], RunStatus]]:
        try:
            yield self._find()
        finally:
            if not self._stays:
                self._disconnect()

    def _find(self) -> tuple[Peer[Coordinator], RunStatus]:
        if self._transport and (found := self._newest(self._transport)):
            return found
        self._disconnect()
        if is_on_ray() and (found := self._newest(default_transport())):
            return found
        clusters = {cluster.address: cluster for cluster in discovery.clusters(self.url) if answers(cluster.address)}
        running = None
        if not is_on_ray():
            running = discovery.running_address()
        if running and running not in clusters:
            clusters[running] = Cluster(running)
        for cluster in clusters.values():
            self._transport = RelayedTransport()
            self._transport.connect(cluster, Host())
            if found := self._newest(self._transport):
                return found
            self._disconnect()
        if is_on_ray():
            where = " or on this process's Ray cluster"
        elif running:
            where = f" or on the Ray cluster at {running}"
        else:
            where = ", and RAY_ADDRESS is not set"
        raise NoJobError(f"no live job has the run {self.url} on this host{where}")

    def _newest(self, transport: Transport) -> tuple[Peer[Coordinator], RunStatus] | None:
        """Find the job with the newest epoch. An older one may not yet have noticed that it was replaced."""
        if transport.outage:
            return None
        found = []
        for name in transport.names(names.coordinator_prefix(self.url)):
            with suppress(GoneError):
                job = replace(transport.peer(Coordinator, name, _STATUS_S), title="the job")
                status = job.call(Coordinator.status)
                if status.state != "ended":
                    found.append((replace(job, timeout_s=self._timeout_s + MARGIN_S), status))
        return max(found, key=lambda item: item[1].epoch, default=None)

    def _disconnect(self) -> None:
        transport = self._transport
        self._transport = None
        if transport:
            transport.disconnect()


def connect(url: str | os.PathLike[str], *, timeout_s: float = 600) -> RunClient:
    """Find the live job on the run at `url`, or raise. `timeout_s` bounds each request.

    It needs Ray's token, and no access to storage.
    """
    client = RunClient(url, timeout_s=timeout_s)
    client.status()
    return client
