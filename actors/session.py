"""One rank's connections for the life of a Checkpointer: Ray, the coordinator and its keeper."""

import logging
import socket
from collections.abc import Sequence
from concurrent.futures import InvalidStateError
from contextlib import suppress
from typing import Any

import ray

from ckpt_service.actors import cluster, names
from ckpt_service.actors.coordinator import MARGIN_S, CoordinatorLink
from ckpt_service.actors.discovery import Notice
from ckpt_service.actors.keeper_link import KeeperLink
from ckpt_service.actors.rendezvous import Rendezvous
from ckpt_service.actors.rpc import Stop
from ckpt_service.errors import CheckpointError, ServiceError, as_checkpoint_error, name_ranks, some
from ckpt_service.protocol.messages import Caller, Member, Opened, Order, Progress, Standing
from ckpt_service.protocol.settings import Settings
from ckpt_service.storage.writer import Claim

log = logging.getLogger("ckpt_service")

# How long a rank that is failing waits for the others to close.
_FAILING_WAIT_S = 5.0


class Session:
    """One generation of a job whose coordinator and keeper have been started. Setting `stop` ends its waits."""

    def __init__(self, settings: Settings, caller: Caller, coordinator: str, keeper: KeeperLink | None) -> None:
        self.settings, self.caller, self.keeper = settings, caller, keeper
        self.rank, self.world_size = caller.rank, caller.world_size
        self.stop = Stop()
        self.coordinator = CoordinatorLink(coordinator, settings, self.stop)
        self.node = ray.get_runtime_context().get_node_id()
        self.standing: Standing | None = None
        self.lost: CheckpointError | None = None  # once no save can ever work again
        self.opened: Opened

    def open(self, known_claim: Claim | None = None) -> None:
        """All ranks succeed or fail."""
        self.opened = opened = self.enter(None, known_claim)
        failure = None
        try:
            if self.keeper and opened.standing:
                self.keeper.serve(self.caller, opened.standing.claim, opened.is_new)
        except CheckpointError as error:
            failure = as_checkpoint_error(error)
        self.coordinator.wait(self.coordinator.begin("ready", self.caller, Progress(failure, [])))

    def enter(self, last_order: Order | None, known_claim: Claim | None = None) -> Opened:
        member = Member(self.node, self.keeper.name if self.keeper else None, self.standing, last_order, known_claim)
        opened: Opened = self.coordinator.call("enter", self.caller, member)
        self.hear(opened.standing)
        return opened

    def hear(self, standing: Standing | None) -> None:
        if standing and (self.standing is None or standing.recency > self.standing.recency):
            self.standing = standing

    def check_node(self) -> None:
        """Raise if this rank's Ray node has died. A process that Ray did not start outlives it."""
        if not self.lost and not any(node["Alive"] for node in ray.nodes() if node["NodeID"] == self.node):
            self.lost = ServiceError(
                f"the Ray node of rank {self.rank} is gone, and with it the actors that make its saves. "
                "Start Ray on this host again, and restart the job"
            )
        if self.lost:
            raise as_checkpoint_error(self.lost)

    def relay_log(self) -> None:
        """On rank 0, log what the coordinator has to say."""
        with suppress(CheckpointError):
            for level, text in self.coordinator.remote.call("take_log", stop=self.stop) if self.rank == 0 else ():
                log.log(level, "%s", text)

    def poison(self) -> None:
        """From now on no save is staged, and no call waits. Any thread may call it."""
        with suppress(InvalidStateError):
            self.stop.set_result(None)

    def close(self, *, failing: bool = False) -> None:
        """Call when it is poisoned and no save is running. The actors are their driver's to end."""


class OwnSession(Session):
    """The ranks of the default process group find or start Ray, and start a job on it."""

    def __init__(self, settings: Settings) -> None:
        self._meeting = meeting = Rendezvous()
        self.settings = settings = settings.within(meeting.group_timeout_s)
        self._lease: cluster.Lease | None = None
        self._notice: Notice | None = None
        self.keeper = None
        try:
            name = self._lead() if meeting.rank == 0 else self._follow()
            self.keeper = None if settings.read_only else KeeperLink(settings, name)
            super().__init__(settings, Caller(0, meeting.rank, meeting.world_size), name, self.keeper)
            self.open()
        except BaseException:
            self.close(failing=True)
            raise

    def close(self, *, failing: bool = False) -> None:
        try:
            if self._notice:
                self._notice.remove()
            if self.keeper:
                self.keeper.close(linger=failing and self.settings.has_memory_tier)
            if hasattr(self, "caller"):
                with suppress(CheckpointError):
                    why = "failed" if failing else "closed its Checkpointer"
                    if self.coordinator.remote.call("leave", self.caller, why):
                        self.coordinator.remote.kill()
        finally:
            if self._lease:
                self._lease.release(
                    lambda: self._wait_for_others(_FAILING_WAIT_S if failing else self.settings.timeout_s)
                )
            # Rank 0 holds the store, and may have left already.
            with suppress(RuntimeError):
                self._meeting.post("closed", None)

    def _lead(self) -> str:
        meeting, settings = self._meeting, self.settings
        try:
            others = self._greet(range(1, meeting.world_size))
            address = cluster.running_address()
            _check_agreement([self._hello(), *others], address)
            self._lease = cluster.Lease(address)
            name = names.new_coordinator(settings)
            # A reader's coordinator lives for as long as this first handle does.
            self._started = CoordinatorLink(name, settings, Stop())
        except CheckpointError as error:
            meeting.post("answer", {"error": str(error)})
            self._wait_for_others(_FAILING_WAIT_S)
            raise
        if not settings.read_only:
            self._notice = Notice(settings.location.url, self._lease.address)
        meeting.post("answer", {"address": self._lease.address, "name": name})
        return name

    def _follow(self) -> str:
        self._greet([0])
        (answer,) = self._meeting.collect("answer", [0], self.settings.timeout_s + MARGIN_S, "build a Checkpointer")
        if "error" in answer:
            raise CheckpointError(answer["error"])
        self._lease = cluster.Lease(answer["address"])
        if not names.live(answer["name"]):
            raise CheckpointError("the coordinator is not on this process's Ray cluster: all ranks must use one")
        return answer["name"]

    def _greet(self, ranks: Sequence[int]) -> list[dict[str, Any]]:
        """Wait until `ranks` build a Checkpointer too. One that comes after another has given up gets its error."""
        meeting = self._meeting
        meeting.post("hello", self._hello())
        try:
            hellos = meeting.collect("hello", ranks, self.settings.join_timeout_s, "build a Checkpointer")
        except CheckpointError as error:
            hellos = [{"error": f"{error}. Every rank must build one. If some take longer, raise join_timeout_s"}]
            with suppress(RuntimeError):
                meeting.post("hello", hellos[0])
        for hello in hellos:
            if "error" in hello:
                raise CheckpointError(hello["error"])
        return hellos

    def _hello(self) -> dict[str, Any]:
        settings = self.settings
        return {
            "url": settings.location.url,
            "read_only": settings.read_only,
            "schedule": repr(settings.schedule),
            "host": socket.gethostname(),
        }

    def _wait_for_others(self, timeout_s: float) -> None:
        """A process that is still connected when its cluster stops is killed by Ray."""
        if self._meeting.rank == 0:
            with suppress(CheckpointError):
                self._meeting.collect("closed", range(1, self._meeting.world_size), timeout_s, "close")


def _check_agreement(hellos: list[dict[str, Any]], address: str | None) -> None:
    for option in ("url", "read_only", "schedule"):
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
