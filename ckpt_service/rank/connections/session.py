"""One rank's connections for one generation of a job: to the coordinator, and to its keeper."""

import logging
import socket
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import replace

from ckpt_service.errors import CheckpointError, ServiceError, as_checkpoint_error
from ckpt_service.format.blocks import block_bytes_for
from ckpt_service.memory.arena import arena_sizes
from ckpt_service.protocol import MARGIN_S, Patience, Peer, Retry, Settings, Stop, Transport
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.messages.commands import Command
from ckpt_service.protocol.messages.job import Caller, Departure, JoinResult, LineageState, RankInfo, Speaker
from ckpt_service.protocol.messages.restoring import PhaseReport
from ckpt_service.protocol.messages.saving import Ticket
from ckpt_service.rank.connections.faults import fault_of
from ckpt_service.rank.connections.keeper_link import KeeperLink
from ckpt_service.storage.run import Claim

log = logging.getLogger("ckpt_service")

_POLL_S = 0.05
# How long a rank that is failing waits for the others to close.
FAILING_WAIT_S = 5.0


def start_coordinator(transport: Transport, name: str, settings: Settings, stop: Stop) -> Peer[Coordinator]:
    """Start it unless it runs. Whoever finds it dead starts another under its name, until `stop` is set."""
    peer = transport.start(Coordinator, name, settings)
    if settings.read_only:
        retry = Retry.NEVER
    else:
        retry = Retry.REPLACEMENT
    return replace(peer, title="the coordinator", timeout_s=settings.timeout_s + MARGIN_S, retry=retry, stop=stop)


class Session:
    """Starts the coordinator if nobody has. `after_close` is told how long it may wait for the job's end."""

    def __init__(
        self, transport: Transport, settings: Settings, caller: Caller, coordinator: str, keeper: KeeperLink | None
    ) -> None:
        self.transport = transport
        self.settings = settings
        self._caller = caller
        self.keeper = keeper
        self.patience = Patience(settings)  # whoever knows the process group gives it the timeout
        self.rank = caller.rank
        self.world_size = caller.world_size
        self.node = transport.node
        self.stop = Stop()
        self.coordinator = start_coordinator(transport, coordinator, settings, self.stop)
        self.lineage: LineageState | None = None
        self.lost: CheckpointError | None = None  # once no save can ever work again
        self._outage: tuple[ServiceError, float] | None = None  # and when it began, until the ranks have entered again
        self.joined: JoinResult
        self.speaker: Speaker | None = None
        self.after_close: Callable[[float], None] = lambda _: None

    @property
    def caller(self) -> Caller:
        """Who is calling the coordinator, which so learns of the process group's present timeout."""
        return self._caller._replace(group_timeout_s=self.patience.group_timeout_s())

    @property
    def outage(self) -> ServiceError | None:
        """Why no save can be made for now."""
        if (cause := self.transport.outage) and not self._outage:
            self._outage = ServiceError(f"rank {self.rank} cannot save, since {cause}"), time.monotonic()
        if outage := self._outage:
            return outage[0]
        return None

    def reconnect(self, last_command: Command | None) -> None:
        """Try once to end an outage, with a new keeper and a new coordinator if need be."""
        self.transport.reconnect(self.stop)
        self.node = self.transport.node
        if self.keeper:
            self.keeper.restart_if_dead()
        self.enter(last_command)
        self._outage = None

    def await_service(self) -> None:
        """Wait for an outage to end while it is new, and otherwise raise.

        The other ranks wait `join_timeout_s` for this one to join a save, so it takes half of that.
        """
        patience_s = self.patience.join_s() / 2
        while (error := self.outage) and (outage := self._outage):
            if time.monotonic() > outage[1] + patience_s or futures.wait([self.stop], _POLL_S).done:
                raise as_checkpoint_error(error)

    def open(self, known_claim: Claim | None = None) -> None:
        """Enter the job and attach the keeper. All ranks succeed or fail."""
        joined = self.enter(None, known_claim)
        failure = None
        try:
            if self.keeper and joined.lineage:
                self.keeper.serve(self._caller, joined.lineage.claim, joined.is_new, self.patience)
        except CheckpointError as error:
            failure = as_checkpoint_error(error)
        replace(self.coordinator, retry=Retry.NEVER).call(Coordinator.ready, self.caller, PhaseReport(failure, []))
        self.relay_log()

    def enter(self, last_command: Command | None, known_claim: Claim | None = None) -> JoinResult:
        """Tell a new coordinator what this rank knows, and wait until all ranks have."""
        _, buffer_bytes = arena_sizes(self.settings.staging.host_bytes, self.settings.has_memory_tier)
        keeper = self.keeper.name if self.keeper else None
        block_bytes = block_bytes_for(buffer_bytes)
        info = RankInfo(self.node, keeper, self.lineage, last_command, known_claim, block_bytes, socket.gethostname())
        self.joined = self.coordinator.call(Coordinator.enter, self.caller, info)
        self.speaker = self.joined.speaker
        self.on_lineage(self.joined.lineage)
        return self.joined

    def on_lineage(self, lineage: LineageState | None) -> None:
        if lineage and (self.lineage is None or lineage.recency >= self.lineage.recency):
            self.lineage = lineage

    def on_ticket(self, ticket: Ticket) -> None:
        if not ticket.location:  # or the lineage is another run's
            self.on_lineage(ticket.lineage)
        self.speaker = ticket.speaker

    def check_node(self) -> None:
        """Raise if this rank's node has left the cluster for good. A process that Ray did not start outlives that."""
        if self.transport.can_reconnect:
            return
        if self.lost or self.node not in self.transport.live_nodes():
            self.lost = ServiceError(
                f"the Ray node of rank {self.rank} is gone, and with it the actors that make its saves. "
                "Start Ray on this host again, and restart the job"
            )
            raise as_checkpoint_error(self.lost)

    def relay_log(self) -> None:
        """On rank 0, log what the coordinator has to say."""
        if self.rank == 0:
            with suppress(CheckpointError):
                for level, text in self.coordinator.call(Coordinator.take_log):
                    log.log(level, "%s", text)

    def poison(self) -> None:
        """Stage no more saves, and end all waits. Any thread may call it."""
        with suppress(futures.InvalidStateError):
            self.stop.set_result(None)

    def close(self, failing: bool, cause: BaseException | None = None, linger: bool = False) -> None:
        """Leave the job, when no save is running. The last rank ends the services, unless they are a driver's.

        With `linger`, the snapshots stay for the next job.
        """
        self.poison()
        if failing:
            patience_s = FAILING_WAIT_S
        else:
            patience_s = self.settings.timeout_s
        try:
            if not self.settings.is_supervised:
                if cause:
                    self._tell_fault(cause)
                if self.keeper:
                    self.keeper.close(linger)
                self._leave(failing)
        except KeyboardInterrupt:
            patience_s = 0
            self.coordinator.tell(Coordinator.on_rank_death, self.caller)
            raise
        finally:
            self.after_close(patience_s)

    @contextmanager
    def abandoned_on_interrupt(self) -> Iterator[None]:
        """On Ctrl-C, leave at once, as a rank that dies does, but for its snapshots. Staged saves still commit."""
        try:
            yield
        except KeyboardInterrupt:
            self.poison()
            if self.keeper and not self.settings.is_supervised:
                self.keeper.abandon()
            self.after_close(0)
            raise

    def _tell_fault(self, cause: BaseException) -> None:
        """Do so before the keeper retires, since that may be the last to leave, and end the job's record."""
        coordinator = replace(self.coordinator, retry=Retry.NEVER, stop=None, timeout_s=FAILING_WAIT_S)
        with suppress(CheckpointError):
            coordinator.call(Coordinator.on_fault, self.caller, fault_of(cause))

    def _leave(self, failing: bool) -> None:
        coordinator = replace(self.coordinator, retry=Retry.NEVER, stop=None)
        if failing:
            why = Departure.FAILED
        else:
            why = Departure.CLOSED
        with suppress(CheckpointError):
            is_last = coordinator.call(Coordinator.leave, self.caller, why)
            if is_last:
                coordinator.endpoint.stop()
