"""Typed calls between ranks, keepers and the coordinator, over Ray or within one process.

A call names its method by the function itself, as in `keeper.call(Keeper.begin, ticket, part)`, so that mypy checks
the arguments and the result. Every wait has a deadline, and every error is a CheckpointError.
"""

import asyncio
import functools
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Protocol, TypeVar

from ckpt_service.errors import CheckpointError, GoneError, ServiceError, SilenceError, as_checkpoint_error
from ckpt_service.protocol.network import LOOPBACK
from ckpt_service.protocol.tasks import Tasks

S = TypeVar("S")
T = TypeVar("T")
P = ParamSpec("P")
Method = Callable[Concatenate[S, P], Awaitable[T]]

# Added to a service's own deadline, since it knows better what it was waiting for.
MARGIN_S = 30.0
# A token that the user gives to every host is the private cluster's too, and need not be sent.
TOKEN_VARIABLE = "RAY_AUTH_TOKEN"
_RESEND_S = 0.05
_REPLACING_S = 60.0
_MAX_REPLACEMENTS = 5  # in one call
_ROUTINE_CALLS_PER_S = 200
_MAX_SPACING_S = 25.0  # a coordinator that hears of no keeper for 30 s ends


def call_spacing_s(world_size: int) -> float:
    """Give the time between a rank's routine calls of one kind, so that all ranks' do not crowd the coordinator."""
    return min(world_size / _ROUTINE_CALLS_PER_S, _MAX_SPACING_S)


class Cluster(NamedTuple):
    """Where a job's services run."""

    address: str
    is_private: bool = False  # the job starts its nodes, and ends them
    token: str | None = None  # of a private one


class Host(NamedTuple):
    """What a process that joins a cluster does for its host."""

    url: str | None = None  # it lets operators find the job on this run
    starts_node: bool = False  # of a private cluster
    ranks: int = 1  # on this host
    ip: str | None = None  # at which the job's other hosts reach this one: loopback if it has none
    signals: tuple[int, ...] = ()  # that the processes which it starts must outlast


class Stop(futures.Future[None]):
    """Ends the waits of the peers that were given it, once it is set."""


class DisconnectedError(Exception):
    """Raised by an endpoint whose service has died, or whose connection has broken."""


class Endpoint(Protocol):
    """One running service, as a transport reaches it. Two that are equal lead to the same one."""

    def send(self, method: str, args: tuple[Any, ...]) -> futures.Future[Any]: ...

    def stop(self) -> None:
        """End the service, and return once it has ended."""


class Service:
    """A coordinator or a keeper. All its methods run on one event loop."""

    def __init__(self, transport: "Transport", name: str, tasks: Tasks) -> None:
        self._transport = transport
        self._name = name
        self._tasks = tasks

    async def ping(self) -> None:
        """Answer, which shows that it is alive."""

    async def exit(self) -> None:
        """Let go of what it holds. The transport then ends it, and the calls that are under way."""

    def _end_soon(self) -> None:
        self._transport.find(self._name).send("exit", ())


class Retry(Enum):
    """What a call does when it is disconnected."""

    NEVER = auto()
    REPLACEMENT = auto()  # goes to the service that has taken the name over; never twice to one
    ALWAYS = auto()  # for calls that may arrive twice, so it outlasts a broken connection too


@dataclass
class _Route:
    locate: Callable[[], Endpoint]
    endpoint: Endpoint | None = None
    starts: bool = False  # whether `locate` starts a service if there is none
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass(frozen=True)
class Peer(Generic[S]):
    """Calls one service. Errors call it `title`. Copies made with `dataclasses.replace` share the connection."""

    route: _Route
    title: str
    timeout_s: float
    retry: Retry = Retry.NEVER
    stop: Stop | None = None

    @property
    def endpoint(self) -> Endpoint:
        endpoint = self.route.endpoint or self.route.locate()
        self.route.endpoint = endpoint
        return endpoint

    def call(self, method: Method[S, P, T], *args: P.args, **_: P.kwargs) -> T:
        """Make a call, and block for its result."""
        return self.wait(self._send(method.__name__, args))

    def send(self, method: Method[S, P, T], *args: P.args, **_: P.kwargs) -> futures.Future[T]:
        """Begin a call."""
        return self._send(method.__name__, args)

    def tell(self, method: Method[S, P, Any], *args: P.args, **_: P.kwargs) -> None:
        """Send news that needs no answer, and is worth nothing to a replacement."""
        with suppress(CheckpointError):
            self.endpoint.send(method.__name__, args)

    async def ask(self, method: Method[S, P, T], *args: P.args, **_: P.kwargs) -> T:
        """Make a call from an event loop."""
        # Looking a name up blocks, and so does copying an array.
        may_block = self.route.endpoint is None or any(hasattr(item, "__array__") for item in args)
        send = functools.partial(self._send, method.__name__, args)
        try:
            if may_block:
                answer = await asyncio.to_thread(send)
            else:
                answer = send()
            async with asyncio.timeout(self.timeout_s):
                return await asyncio.wrap_future(answer)
        except TimeoutError:
            raise self._silence() from None

    def wait(self, answer: futures.Future[T]) -> T:
        """Block for the result of `send`."""
        awaited: list[futures.Future[Any]] = [answer]
        if self.stop:
            awaited.append(self.stop)
        futures.wait(awaited, self.timeout_s, futures.FIRST_COMPLETED)
        if not answer.done():
            if self._is_stopped():
                raise ServiceError("the group has ended")
            raise self._silence()
        if error := answer.exception():
            raise as_checkpoint_error(error)  # a copy, so that the future holds on to no stack frame
        return answer.result()

    def _is_stopped(self) -> bool:
        return self.stop is not None and self.stop.done()

    def _silence(self) -> SilenceError:
        return SilenceError(f"{self.title} did not answer within {self.timeout_s:g} s")

    def _send(self, method: str, args: tuple[Any, ...]) -> futures.Future[Any]:
        answer: futures.Future[Any] = futures.Future()
        answer.set_running_or_notify_cancel()
        deadline = time.monotonic() + self.timeout_s
        tried = []

        def attempt(endpoint: Endpoint) -> None:
            if endpoint not in tried:
                tried.append(endpoint)
            endpoint.send(method, args).add_done_callback(on_reply)

        def on_reply(reply: futures.Future[Any]) -> None:
            error = reply.exception()
            if isinstance(error, DisconnectedError):
                threading.Thread(target=resend, args=[error], name="ckpt-resend", daemon=True).start()
            elif error:
                answer.set_exception(as_checkpoint_error(error))
            else:
                answer.set_result(reply.result())

        def resend(cause: DisconnectedError) -> None:
            try:
                endpoint = None
                if len(tried) < _MAX_REPLACEMENTS and time.monotonic() < deadline:
                    endpoint = self._reroute(tried[-1])
                if not endpoint:
                    raise GoneError(f"{self.title} is gone: {cause}")
                attempt(endpoint)
            except Exception as error:
                answer.set_exception(as_checkpoint_error(error))

        attempt(self.endpoint)
        return answer

    def _reroute(self, old: Endpoint) -> Endpoint | None:
        """Find where a call that was disconnected from `old` may go next, if anywhere."""
        route = self.route
        deadline = time.monotonic() + _REPLACING_S
        if self.retry is not Retry.REPLACEMENT:
            # The name may lead to a replacement by now.
            if not route.starts:
                route.endpoint = None
            if self.retry is Retry.NEVER:
                return None
            time.sleep(_RESEND_S)
            return self.endpoint
        with route.lock:
            while route.endpoint == old and time.monotonic() < deadline and not self._is_stopped():
                # Until the transport has noticed the death, the name leads to the old one.
                with suppress(GoneError):
                    route.endpoint = route.locate()
                if route.endpoint == old:
                    ping = old.send("ping", ())
                    if futures.wait([ping], 1).done and not ping.exception():
                        break  # only the connection was lost
                    time.sleep(_RESEND_S)
            if route.endpoint == old:
                return None
            return route.endpoint


class Transport(ABC):
    """Starts services on this node, and finds them by name on any."""

    can_reconnect = False  # whether it notices an `outage`, and can get over one

    def __init__(self) -> None:
        self._route = functools.lru_cache(1 << 14)(lambda name: _Route(functools.partial(self.find, name)))

    def start(
        self, kind: Callable[Concatenate["Transport", str, P], S], name: str, *args: P.args, **_: P.kwargs
    ) -> Peer[S]:
        """Start a service unless one has that name. A peer that retries starts another when it has died."""
        locate = functools.partial(self._start, kind, name, args)
        return Peer(_Route(locate, locate(), starts=True), name, MARGIN_S)

    def peer(self, kind: type[S], name: str, timeout_s: float, retry: Retry = Retry.NEVER) -> Peer[S]:
        """Refer to a service by name. A call raises GoneError if none has it."""
        return Peer(self._route(name), f"a {name.partition('/')[0]}", timeout_s, retry)

    @property
    @abstractmethod
    def node(self) -> str: ...

    @property
    def host(self) -> str:
        """The address at which the cluster's other nodes reach this one."""
        return LOOPBACK

    @abstractmethod
    def names(self, prefix: str) -> list[str]:
        """List the live services whose names start so."""

    def live_nodes(self) -> set[str]:
        return {self.node}

    def draining_nodes(self) -> set[str]:
        """Find the nodes that are about to be taken away."""
        return set()

    @property
    def memory_threshold(self) -> float:
        """The share of this node's memory past which the cluster kills processes."""
        return 1.0

    @property
    def outage(self) -> str | None:
        """Why no service can be reached, until `reconnect` succeeds."""
        return None

    def connect(self, cluster: Cluster | None, host: Host) -> Cluster:
        """Join `cluster`. With None, join the one that is running, or else start a private one."""
        return Cluster("")

    def reconnect(self, stop: Stop) -> None:  # noqa: B027
        """Try once to end an outage, perhaps on a new node."""

    def disconnect(self, patience_s: float = 0) -> None:  # noqa: B027
        """Leave the cluster. If a node ends with that, first wait so long for the job's services to end."""

    def is_own_handler(self, handler: object) -> bool:
        """Whether a signal's handler comes from the transport's library, and so says nothing of the program."""
        return False

    @abstractmethod
    def _start(self, kind: Callable[..., Any], name: str, args: tuple[Any, ...]) -> Endpoint: ...

    @abstractmethod
    def find(self, name: str) -> Endpoint: ...
