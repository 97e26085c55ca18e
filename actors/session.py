"""One rank's connections for the life of a Checkpointer: Ray, the coordinator, its keeper and its buffers."""

import os
import socket
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ckpt_service.actors import cluster, coordinator
from ckpt_service.actors.keeper import KeeperActor, identify
from ckpt_service.actors.rendezvous import Rendezvous
from ckpt_service.actors.rpc import Remote
from ckpt_service.errors import CheckpointError, as_checkpoint_error, name_ranks, some
from ckpt_service.protocol.messages import Opened, Progress
from ckpt_service.protocol.settings import Settings
from ckpt_service.transfer.arena import Arena
from ckpt_service.transfer.pool import Pool

# The actors keep their own deadlines, and know better what they were waiting for.
_MARGIN_S = 30.0
# How long a rank that is failing waits for the others to close.
_FAILING_WAIT_S = 5.0


class Session:
    """Every rank builds one with the same settings, and all of them succeed or fail."""

    def __init__(self, settings: Settings) -> None:
        self._meeting = meeting = Rendezvous()
        self.rank, self.world_size = meeting.rank, meeting.world_size
        stall_s = min(settings.timeout_s, 0.9 * meeting.group_timeout_s)
        self.settings = replace(
            settings,
            world_size=self.world_size,
            stall_s=stall_s,
            join_timeout_s=min(settings.join_timeout_s, 0.9 * stall_s),
        )
        self._call_s = settings.timeout_s + _MARGIN_S
        self._lease: cluster.Lease | None = None
        self.coordinator: Remote
        self.keeper: Remote
        self.pool: Pool
        try:
            self._open()
        except BaseException:
            self.close(failing=True)
            raise

    def close(self, *, failing: bool = False) -> None:
        """Call when no save is running."""
        try:
            if hasattr(self, "pool"):
                self.pool.close()
            if hasattr(self, "keeper"):
                self.keeper.kill()
            if hasattr(self, "coordinator"):
                with suppress(CheckpointError):
                    if self.coordinator.call("leave", self.rank, "failed" if failing else "closed its Checkpointer"):
                        self.coordinator.kill()
        finally:
            if self._lease:
                self._lease.release(
                    lambda: self._wait_for_others(_FAILING_WAIT_S if failing else self.settings.timeout_s)
                )
            # Rank 0 holds the store, and may have left already.
            with suppress(RuntimeError):
                self._meeting.post("closed", None)

    def _open(self) -> None:
        settings = self.settings
        if self.rank == 0:
            self._lead()
        else:
            self._follow()
        opening = self.coordinator.send("open")
        failure = None
        try:
            if not settings.read_only:
                arguments = (settings, self.rank, self.coordinator.handle, identify(os.getpid()))
                title = f"the keeper of rank {self.rank}"
                self.keeper = Remote.start_here(
                    KeeperActor,
                    *arguments,
                    name=f"keeper/{self._job}/{self.rank}",
                    title=title,
                    timeout_s=self._call_s,
                )
                self.keeper.send("watch")
            opened: Opened = self.coordinator.result(opening)
            self.has_checkpoints = opened.has_checkpoints
            if opened.claim:
                self.pool = Pool(Arena.attach(self.keeper.call("attach", opened.claim)))
        except CheckpointError as error:
            failure = as_checkpoint_error(error)
        self.coordinator.call("ready", self.rank, Progress(failure, []))

    def _lead(self) -> None:
        meeting = self._meeting
        try:
            others = meeting.collect(
                "hello", range(1, self.world_size), self.settings.timeout_s, "build a Checkpointer"
            )
            address = cluster.running_address()
            _check_agreement([self._hello(), *others], address)
            self._lease = cluster.Lease(address)
            name = coordinator.new_name(self.settings)
            self._job = name.rpartition("/")[2]
            self.coordinator = Remote.start_here(
                coordinator.CoordinatorActor,
                self.settings,
                name=name,
                title=coordinator.TITLE,
                timeout_s=self._call_s,
                detached=not self.settings.read_only,
            )
        except CheckpointError as error:
            meeting.post("answer", {"error": str(error)})
            self._wait_for_others(_FAILING_WAIT_S)
            raise
        meeting.post("answer", {"address": self._lease.address, "name": name})

    def _follow(self) -> None:
        self._meeting.post("hello", self._hello())
        (answer,) = self._meeting.collect("answer", [0], self._call_s, "build a Checkpointer")
        if "error" in answer:
            raise CheckpointError(answer["error"])
        self._lease = cluster.Lease(answer["address"])
        self._job = answer["name"].rpartition("/")[2]
        self.coordinator = Remote.find(answer["name"], coordinator.TITLE, self._call_s)

    def _hello(self) -> dict[str, Any]:
        return {
            "url": self.settings.location.url,
            "read_only": self.settings.read_only,
            "host": socket.gethostname(),
        }

    def _wait_for_others(self, timeout_s: float) -> None:
        """A process that is still connected when its cluster stops is killed by Ray."""
        if self.rank == 0:
            with suppress(CheckpointError):
                self._meeting.collect("closed", range(1, self.world_size), timeout_s, "close")


def _check_agreement(hellos: list[dict[str, Any]], address: str | None) -> None:
    for option in ("url", "read_only"):
        ranks = [rank for rank, hello in enumerate(hellos) if hello[option] != hellos[0][option]]
        if ranks:
            raise CheckpointError(
                f"every rank must give the same {option}, but rank 0 gave {hellos[0][option]} and "
                f"{name_ranks(ranks)} {hellos[ranks[0]][option]}"
            )
    hosts = sorted({hello["host"] for hello in hellos})
    if address is None and len(hosts) > 1:
        raise CheckpointError(
            f"the ranks are on several hosts ({some(hosts)}) and there is no Ray cluster. Before launching, run "
            "`ray start --head` on one host and `ray start --address=HOST:6379` on each of the others"
        )
