"""A rank's call to join a save, which returns when all ranks have made it."""

import itertools
from contextlib import ExitStack
from dataclasses import replace

from ckpt_service.errors import CheckpointError, ServiceError, as_checkpoint_error
from ckpt_service.protocol.coordinator.coordinator import Coordinator
from ckpt_service.protocol.messages.job import Resend
from ckpt_service.protocol.messages.saving import Postponement, RankInventory, SaveJoin, SaveRequest, Ticket
from ckpt_service.rank.connections.keeper_link import KeeperLink
from ckpt_service.rank.connections.session import Session
from ckpt_service.rank.connections.together import call_together
from ckpt_service.transfer.host.pool import Pool
from ckpt_service.transfer.save.capture import Capture

Answer = Ticket | Postponement | None  # None if the save is deferred

_serials = itertools.count()


class Join:
    """Is built on the training thread, so that a rank's joins are numbered in the order of its saves.

    `capture` may be the error that keeps this rank from saving, or None while it is accumulating gradients.
    """

    def __init__(self, session: Session, request: SaveRequest, capture: Capture | CheckpointError | None) -> None:
        self._session = session
        self._request = request
        self._capture = capture
        self._serial = next(_serials)

    def despite_outages(self, link: KeeperLink, stack: ExitStack) -> tuple[Pool | None, Answer]:
        """Take the keeper's buffers until `stack` closes, and join.

        A join that an outage cuts off is made again. A rank that saw the outage sooner waits it out and joins then,
        and it would hold training up for `join_timeout_s` if the others had given the save up.
        """
        session = self._session
        coordinator_id = None
        while True:
            session.await_service()
            coordinator_id = coordinator_id or session.joined.coordinator_id
            pool = None
            try:
                pool = stack.enter_context(link.in_use())
                inventory = self._inventory()
            except CheckpointError as error:
                inventory = as_checkpoint_error(error)
            try:
                return pool, self._join(inventory, link.name, coordinator_id)
            except ServiceError:
                if not session.outage:
                    raise
            stack.close()  # so that the keeper can be replaced

    def _inventory(self) -> RankInventory | CheckpointError | None:
        if isinstance(self._capture, Capture):
            return self._capture.inventory()
        return self._capture

    def _join(self, inventory: RankInventory | CheckpointError | None, keeper: str, coordinator_id: str) -> Answer:
        digests = b""
        sightings = b""
        if isinstance(self._capture, Capture):
            digests = self._capture.rank_specific_digests()
            sightings = self._capture.sightings()
        metrics = {name: float(value) for name, value in self._request.metrics.items()}
        request = replace(self._request, metrics=metrics)
        whole = SaveJoin(request, inventory, keeper, coordinator_id, digests, self._serial, sightings)
        brief = whole
        if isinstance(inventory, RankInventory):
            brief = whole._replace(inventory=inventory.digest)  # enough for a coordinator that has the inventory
        answer = self._call(brief)
        if isinstance(answer, Resend):
            answer = self._call(whole)
        assert not isinstance(answer, Resend)
        return answer

    def _call(self, message: SaveJoin) -> Answer | Resend:
        return call_together(self._session, Coordinator.join_save, self._session.caller, message)
