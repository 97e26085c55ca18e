"""Finding a run's newest version: in the keepers' memory if the job can be reached, and otherwise in storage."""

import logging
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch.distributed import ProcessGroup

from ckpt_service.actors.service.client import RunClient
from ckpt_service.errors import CheckpointError, DamageError, ServiceError, divergence
from ckpt_service.following.leases import MAX_LEASE_S, Lease, lease_checkpoint, lease_snapshot
from ckpt_service.following.version import Seen, Version
from ckpt_service.format import Attempt
from ckpt_service.format.saved import chosen_keys
from ckpt_service.options import seconds, state_keys
from ckpt_service.protocol import Peer, Transport
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.rank.connections.mailbox import ALONE, Group, Mailbox, group_size, on_all_ranks
from ckpt_service.storage.run import Run, Snapshot, Standings
from ckpt_service.storage.run.holds import is_being_deleted
from ckpt_service.storage.run.record import Ending, read_record
from ckpt_service.storage.run.standing import mark_damage
from ckpt_service.storage.stores import Location

log = logging.getLogger("ckpt_service")

POLL_S = 0.5
_SILENCE_S = 10.0
# Looking for a job starts a process that joins Ray, so one that cannot be reached is looked for less and less often.
_MAX_SEARCH_PAUSE_S = 60.0


def follow(
    url: str | os.PathLike[str],
    *,
    only: Iterable[str] = ("model",),
    timeout_s: float | None = None,
    lease_s: float = 300,
    process_group: ProcessGroup | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Iterator[Version]:
    """Iterate over a run's versions as they appear, always skipping to the newest, until its job has finished.

    It never gives one that has diverged. It may start before the job does. It goes on through failures, signals,
    restarts, resizes and rollbacks, so a step may be lower than the one before. It ends once a job has closed, or was
    stopped on request.

    Args:
        url: The run.
        only: The state keys to read. A version's methods take the first by default.
        timeout_s: Raise if no version appears for this long. By default, wait for ever.
        lease_s: A version stays whole until the next is asked for, but no longer than this. At most 1200.
        process_group: Ranks that all follow, and get the same versions, as those of a sharded module must.
        storage_options: For fsspec, such as an endpoint and credentials.
    """
    if isinstance(only, str):
        keys = [only]
    elif isinstance(only, Iterable):
        keys = list(only)
    else:
        keys = only
    state_keys(keys or ())
    if seconds("lease_s", lease_s) > MAX_LEASE_S:
        raise CheckpointError(f"lease_s must be at most {MAX_LEASE_S:g}, not {lease_s!r}")
    patience_s = None
    if timeout_s is not None:
        patience_s = seconds("timeout_s", timeout_s)
    group = process_group or ALONE
    group_size(group)
    return Follower(Location.of(url, storage_options), keys, lease_s, group).versions(patience_s)


class Follower:
    def __init__(self, location: Location, keys: list[str], lease_s: float, group: Group) -> None:
        self._location = location
        self._keys = keys
        self._lease_s = lease_s
        self._group = group
        self._run = Run(location.open())
        self._token = uuid.uuid4().hex
        self._job = _Job(location.url)
        self._last: Attempt | None = None
        self._passed_over: set[Attempt] = set()
        self._seen = Seen()

    def versions(self, timeout_s: float | None) -> Iterator[Version]:
        try:
            # Until all have met, a rank that was restarted could take the last one's version for its own.
            on_all_ranks(self._group, "follow the run", lambda: None)
            while lease := self._agreed(lambda: self._next(timeout_s)):
                try:
                    chosen_keys(lease.checkpoint, self._keys)
                    yield Version(lease, self._keys, self._seen, self._group)
                finally:
                    lease.release()
        finally:
            self._job.disconnect()

    def _agreed(self, choose: Callable[[], Lease | None]) -> Lease | None:
        """Have the first rank choose, and the others read what it holds the lease on."""
        mailbox = Mailbox(self._group)
        if mailbox.rank:
            (answer,) = mailbox.collect("version", [0], float("inf"), "choose a version")
            mailbox.post("heard", None)
            if answer is None:
                return None
            return self._shared(**answer)
        try:
            lease = choose()
            mailbox.post("version", lease and lease.describe())
        except CheckpointError as error:
            mailbox.post("version", {"error": str(error)})
            raise
        finally:
            with suppress(CheckpointError):  # this rank may hold the group's store
                mailbox.collect("heard", range(1, mailbox.world_size), self._lease_s, "ask for the next version")
        return lease

    def _shared(self, **described: Any) -> Lease:
        if described["holders"] and self._job.transport is None:
            self._job.search(None)
        return Lease.shared(self._location, self._run, self._job.transport, self._lease_s, **described)

    def _next(self, timeout_s: float | None) -> Lease | None:
        began = time.monotonic()
        may_have_changed = True
        while True:
            has_finished = False
            if not self._job.is_connected:
                # Before the look for a version, so that the job's last one is not missed.
                epoch = self._run.newest_epoch()
                record = read_record(self._run, epoch)
                has_finished = record is not None and record.ending in (Ending.FINISHED, Ending.STOPPED)
                if epoch and not (record and record.ending):
                    self._job.search(epoch)
            wait_s = 0 if may_have_changed else POLL_S
            snapshot, is_news = self._job.wait_for_change(wait_s)
            if (is_news or may_have_changed) and (lease := self._lease_newest(snapshot)):
                self._last = lease.attempt
                return lease
            if has_finished:
                return None
            if timeout_s is not None and time.monotonic() > began + timeout_s:
                raise CheckpointError(f"{self._location.url} has had no new version for timeout_s={timeout_s:g}")
            may_have_changed = not self._job.is_connected
            if may_have_changed:
                time.sleep(POLL_S)

    def _lease_newest(self, snapshot: Snapshot | None) -> Lease | None:
        last = self._last
        run = self._run
        if snapshot and snapshot.attempt == last:
            return None
        if snapshot and (last is None or snapshot.attempt > last) and (lease := self._from_memory(snapshot)):
            return lease
        # Only a rollback takes the last version out of the lineage, and so lets an older one be the newest.
        standings = Standings(run)
        for item in run.committed([one for one in (last, snapshot and snapshot.attempt) if one]):
            if item == last or not isinstance(item, Attempt):
                return None
            if snapshot and item == snapshot.attempt and (lease := self._from_memory(snapshot)):
                return lease
            if item not in self._passed_over and (lease := self._from_storage(standings, item)):
                return lease
        return None

    def _from_storage(self, standings: Standings, attempt: Attempt) -> Lease | None:
        """Lease a checkpoint if it is good, and has not just made way for another."""
        try:
            info = standings.of(attempt)
            if info.is_good:
                return lease_checkpoint(self._run, attempt, self._token, self._lease_s)
            if info.diverged:
                why = divergence(info.step, info.diverged)
            else:
                why = f"{info.path} has been found damaged"
        except DamageError as error:
            if not self._run.is_committed(attempt) or is_being_deleted(self._run, attempt):
                return None
            mark_damage(self._run.folder_of(attempt), error)
            why = str(error)
        self._passed_over.add(attempt)
        log.warning("a checkpoint that is not good is not followed: %s", why)
        return None

    def _from_memory(self, snapshot: Snapshot) -> Lease | None:
        with suppress(ServiceError, DamageError):
            if transport := self._job.transport:
                return lease_snapshot(self._location, self._run, snapshot, transport, self._token, self._lease_s)
        return None


class _Job:
    """The connection to the run's live job, while there is one."""

    def __init__(self, url: str) -> None:
        self._client = RunClient(url)
        self._coordinator: Peer[Coordinator] | None = None
        self.transport: Transport | None = None
        self._seen: str | None = None
        self._epoch: int | None = None
        self._search_at = 0.0
        self._pause_s = 0.0

    @property
    def is_connected(self) -> bool:
        return self._coordinator is not None

    def search(self, epoch: int | None) -> None:
        if epoch is None or epoch != self._epoch:
            self._epoch = epoch
            self._search_at = 0.0
            self._pause_s = POLL_S
        if time.monotonic() >= self._search_at:
            try:
                coordinator, self.transport = self._client._locate()
                self._coordinator = replace(coordinator, timeout_s=_SILENCE_S)
                self._pause_s = POLL_S
            except CheckpointError:
                self.disconnect()
            self._search_at = time.monotonic() + self._pause_s
            self._pause_s = min(2 * self._pause_s, _MAX_SEARCH_PAUSE_S)

    def wait_for_change(self, timeout_s: float) -> tuple[Snapshot | None, bool]:
        """Give the newest snapshot, and whether the run has changed since the last call."""
        if self._coordinator:
            with suppress(CheckpointError):
                if answer := self._coordinator.call(Coordinator.wait_for_change, self._seen, timeout_s):
                    is_news = answer[0] != self._seen
                    self._seen = answer[0]
                    return answer[1], is_news
            self.disconnect()
        return None, True

    def disconnect(self) -> None:
        self._coordinator = None
        self.transport = None
        self._client.__exit__(None)
