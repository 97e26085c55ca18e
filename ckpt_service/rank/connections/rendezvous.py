"""How the ranks of a process group agree on a cluster and a coordinator."""

import os
import socket
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from ckpt_service.errors import CheckpointError, GoneError, name_ranks
from ckpt_service.protocol import MARGIN_S, TOKEN_VARIABLE, Cluster, Host, Patience, Settings, Transport, names
from ckpt_service.protocol.messages.job import Caller
from ckpt_service.protocol.network import LOOPBACK, address_towards, host_identity, split_address
from ckpt_service.rank.connections import handover
from ckpt_service.rank.connections.custody import Custody
from ckpt_service.rank.connections.keeper_link import KeeperLink
from ckpt_service.rank.connections.mailbox import Group, Mailbox
from ckpt_service.rank.connections.session import FAILING_WAIT_S, Session

_BUILDING = "build a Checkpointer"


def open_session(transport: Transport, settings: Settings, group: Group = None) -> Session:
    """Start a job on the ranks of `group`. Rank 0 finds or starts the cluster, and each host's first rank its node."""
    mailbox = Mailbox(group)
    rendezvous = _Rendezvous(transport, settings, mailbox)
    session = None
    try:
        with ExitStack() as until_all_have_entered:
            if mailbox.rank:
                session = rendezvous.follow()
            else:
                session = rendezvous.lead(until_all_have_entered)
            session.open()
    except BaseException as failure:
        mailbox.post("failed", None)
        if session:
            session.close(True, failure, linger=settings.has_memory_tier)  # those of the job before
        else:
            transport.disconnect(FAILING_WAIT_S)
        raise
    return session


class _Rendezvous:
    """One rank's part, up to a session that is not yet open."""

    def __init__(self, transport: Transport, settings: Settings, mailbox: Mailbox) -> None:
        self._transport = transport
        self._settings = settings
        self._mailbox = mailbox
        self._applicant = handover.Applicant()

    def lead(self, stack: ExitStack) -> Session:
        """Do rank 0's. It offers a private cluster's token until `stack` closes."""
        mailbox = self._mailbox
        hello = self._hello()
        others = range(1, mailbox.world_size)
        try:
            hellos = [hello, *_greet(mailbox, hello, self._settings, others)]
            _check_agreement(hellos)
            firsts = _first_ranks([item["host"] for item in hellos])
            if len(firsts) > 1:
                ip = address_towards(*(hellos[rank]["ip"] for rank in firsts if rank))
            else:
                ip = LOOPBACK
            cluster = self._transport.connect(None, self._host(firsts[0], ip))
            name = names.new_coordinator(self._settings)
            answer: dict[str, Any] = {"cluster": cluster._replace(token=None), "name": name, "firsts": firsts}
            if cluster.token and others:
                digests = [item["digest"] for item in hellos]
                head, _ = split_address(cluster.address)
                answer["port"] = stack.enter_context(handover.offering(cluster.token, digests, head))
            session = self._join(cluster, name, is_first=True)
        except CheckpointError as error:
            mailbox.post("answer", {"error": str(error)})
            mailbox.start_anew()
            with suppress(CheckpointError):
                mailbox.collect("failed", others, FAILING_WAIT_S, "fail")  # this rank holds the store
            raise
        mailbox.post("answer", answer)
        return session

    def follow(self) -> Session:
        mailbox = self._mailbox
        timeout_s = self._settings.timeout_s
        _greet(mailbox, self._hello(), self._settings, [0])
        (answer,) = mailbox.collect("answer", [0], timeout_s + MARGIN_S, _BUILDING)
        cluster = Cluster(*answer["cluster"])
        if "port" in answer:
            head, _ = split_address(cluster.address)
            token = os.environ.get(TOKEN_VARIABLE) or self._applicant.fetch(head, answer["port"], timeout_s)
            cluster = cluster._replace(token=token)
        ranks = answer["firsts"].get(str(mailbox.rank), 0)
        self._transport.connect(cluster, self._host(ranks))
        try:
            self._transport.find(answer["name"])
        except GoneError:
            raise CheckpointError(
                "the coordinator is not on this process's Ray cluster: all ranks must use one"
            ) from None
        return self._join(cluster, answer["name"], is_first=ranks > 0)

    def _hello(self) -> dict[str, Any]:
        settings = self._settings
        ip = None
        if self._mailbox.rank:
            ip = address_towards(self._mailbox.store_host, socket.gethostname())
        return {
            "url": settings.location.url,
            "read_only": settings.read_only,
            "schedule": repr(settings.schedule),
            "host": host_identity(),
            "ip": ip,
            "digest": self._applicant.digest,
        }

    def _host(self, ranks: int, ip: str | None = None) -> Host:
        """Say what a rank does that is the first of `ranks` on its host. The others have 0."""
        url = None
        if ranks and not self._settings.read_only:
            url = self._settings.location.url
        return Host(url, starts_node=ranks > 0, ranks=ranks, ip=ip, signals=self._settings.signals)

    def _join(self, cluster: Cluster, coordinator: str, is_first: bool) -> Session:
        transport = self._transport
        settings = self._settings
        mailbox = self._mailbox
        session = Session(transport, settings, Caller(0, mailbox.rank, mailbox.world_size), coordinator, None)
        if not settings.read_only:
            custody = None
            if cluster.is_private and settings.has_memory_tier:
                custody = Custody(transport, settings, coordinator, inherits=is_first)
            session.keeper = KeeperLink(transport, settings, coordinator, custody)
        session.patience.group_timeout_s = mailbox.group_timeout_s
        session.after_close = transport.disconnect
        return session


def _first_ranks(hosts: list[str]) -> dict[int, int]:
    """Give the first rank of each host, with the number of ranks there."""
    firsts = {host: rank for rank, host in reversed(list(enumerate(hosts)))}
    return {firsts[host]: count for host, count in Counter(hosts).items()}


def _greet(mailbox: Mailbox, hello: dict[str, Any], settings: Settings, ranks: Sequence[int]) -> list[dict[str, Any]]:
    """Wait until `ranks` build a Checkpointer too. One that comes after another has given up gets its error."""
    mailbox.post("hello", hello)
    advice = ". Every rank must build one. If some take longer, raise join_timeout_s"
    try:
        return mailbox.collect("hello", ranks, Patience(settings, mailbox.group_timeout_s).join_s(), _BUILDING, advice)
    except CheckpointError as error:
        mailbox.post("hello", {"error": str(error)})
        raise


def _check_agreement(hellos: list[dict[str, Any]]) -> None:
    for option in ("url", "read_only", "schedule"):
        if ranks := [rank for rank, hello in enumerate(hellos) if hello[option] != hellos[0][option]]:
            raise CheckpointError(
                f"every rank must give the same {option}, but rank 0 gave {hellos[0][option]} and "
                f"{name_ranks(ranks)} {hellos[ranks[0]][option]}"
            )
