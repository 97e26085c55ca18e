"""The relay's process: it is Ray's driver for its parent, and holds this host's private node. See `relay_link`."""

import logging
import os
import shutil
import socket
import sys
import threading
import time
from concurrent import futures
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn

import cloudpickle
import psutil
import ray

from ckpt_service.actors.runtime import cluster, internals, liveness
from ckpt_service.actors.runtime.node import PrivateNode
from ckpt_service.actors.runtime.relay_link import Greeting, Link
from ckpt_service.actors.runtime.transport import Actor, RayTransport
from ckpt_service.errors import CheckpointError, GoneError, as_checkpoint_error
from ckpt_service.protocol import MARGIN_S, DisconnectedError, Settings
from ckpt_service.protocol.names import COORDINATOR
from ckpt_service.protocol.network import LOOPBACK
from ckpt_service.protocol.processes import Process

# A service's name and its actor's id. It stays good through a new relay.
Key = tuple[str, str]

_POLL_S = 0.05
_KILLING_S = 5.0
_HEAD_SILENCE_S = 20.0


class Server:
    """What the parent calls."""

    def __init__(self) -> None:
        self._transport = RayTransport()
        self._actors: dict[Key, Actor] = {}
        self._job: tuple[Key, Settings] | None = None  # that the parent is a rank of, by its coordinator
        self.names = self._transport.names

    def start(self, kind: Any, name: str, args: tuple[Any, ...]) -> Key:
        key = self._keep(name, self._transport.start(kind, name, *args).endpoint)
        if name.startswith(COORDINATOR):
            self._job = key, args[0]
        return key

    def find(self, name: str) -> Key:
        return self._keep(name, self._transport.find(name))

    def send(self, key: Key, method: str, args: tuple[Any, ...]) -> futures.Future[Any]:
        return self._actor(key).send(method, args)

    def stop(self, key: Key) -> None:
        self._actor(key).stop()

    def knows(self, key: Key) -> bool:
        return key in self._actors

    def await_commits(self) -> None:
        """Wait for the saves of the job that the parent was a rank of."""
        if self._job:
            coordinator, settings = self._job
            self.send(coordinator, "await_commits", ()).result(settings.timeout_s + MARGIN_S)

    def _keep(self, name: str, actor: Any) -> Key:
        key = name, internals.actor_id(actor.handle)
        self._actors.setdefault(key, actor)
        return key

    def _actor(self, key: Key) -> Actor:
        with suppress(GoneError):
            if self.knows(key) or self.find(key[0]) == key:
                return self._actors[key]
        raise DisconnectedError("it was lost with its Ray node or cluster")


class Driver:
    """Connects to Ray, serves the parent, and ends with it or with the head."""

    def __init__(self, link: Link, greeting: Greeting, parent: int) -> None:
        self._link = link
        self._greeting = greeting
        self._parent = parent
        self._server = Server()
        self._node: PrivateNode | None = None
        self._is_connected = False
        self._ending = threading.Lock()

    def run(self) -> NoReturn:
        for work in (self._serve, self._watch_parent):
            threading.Thread(target=work, daemon=True).start()
        try:
            self._connect()
        except CheckpointError as error:
            self._reply(0, error, is_error=True)
            self._exit()
        self._is_connected = True
        transport = RayTransport()
        self._reply(0, (ray.get_runtime_context().gcs_address, transport.node, transport.host))
        loss = liveness.wait_for_loss(_HEAD_SILENCE_S, refusal_s=0, pause=self._pause)
        self._reply(None, loss)
        self._exit()

    def _pause(self) -> bool:
        self._print_logs()
        time.sleep(1)
        return True

    def _print_logs(self) -> None:
        if self._node:
            self._node.print_logs()

    def _connect(self) -> None:
        given, spec, folder, sys.argv[0] = self._greeting
        if spec and folder:
            # The wait for Ray's servers is time enough for this.
            threading.Thread(target=import_module, args=["ckpt_service.actors.service.hosts"]).start()
            try:
                with internals.keeping_to_loopback(spec.ip == LOOPBACK):
                    self._node = PrivateNode(spec, folder, given.address or None)
            except Exception as error:
                raise CheckpointError(f"cannot start Ray: {error}") from error
        if given.is_private:
            internals.stop_relaying_logs()
        if self._node:
            given = given._replace(address=self._node.address)
        cluster.connect(given)

    def _serve(self) -> None:
        while data := self._link.receive():
            number, method, pickled = cloudpickle.loads(data)
            try:
                args = cloudpickle.loads(pickled)
            except Exception as error:
                self._reply(number, as_checkpoint_error(error), is_error=True)
                continue
            if method == "send" and self._server.knows(args[0]):
                self._answer(number, method, args)
            else:  # it may wait for the head
                threading.Thread(target=self._answer, args=[number, method, args], daemon=True).start()
        with suppress(Exception):
            self._server.await_commits()
        if self._is_connected and self._node:
            with suppress(Exception):
                self._outlast_job()
        self._exit()

    def _outlast_job(self) -> None:
        """Keep the node for as long as the cluster has a coordinator."""
        if not self._server.names(COORDINATOR):
            return
        self._let_go_of_output()
        while self._server.names(COORDINATOR):
            time.sleep(_POLL_S)

    def _let_go_of_output(self) -> None:
        """End the parent's output, which is all that a task of Slurm waits for. Other ranks may hang until it ends."""
        self._print_logs()
        with open(os.devnull, "w") as nothing:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(nothing.fileno(), stream.fileno())

    def _answer(self, number: int, method: str, args: tuple[Any, ...]) -> None:
        def reply(done: futures.Future[Any]) -> None:
            error = done.exception()
            if error is None:
                self._reply(number, done.result())
            else:
                self._reply(number, error, is_error=True)

        try:
            result = getattr(self._server, method)(*args)
        except DisconnectedError as error:
            self._reply(number, error, is_error=True)
        except Exception as error:
            self._reply(number, as_checkpoint_error(error), is_error=True)
        else:
            if isinstance(result, futures.Future):
                result.add_done_callback(reply)
            else:
                self._reply(number, result)

    def _reply(self, number: int | None, value: Any, is_error: bool = False) -> None:
        self._link.send(number, is_error, cloudpickle.dumps(value))

    def _watch_parent(self) -> None:
        """Notice the parent's death, since its forks hold the link open."""
        while os.getppid() == self._parent:
            time.sleep(0.2)
        self._link.end()

    def _exit(self) -> NoReturn:
        with self._ending:
            try:
                self._print_logs()
                _kill([Process(child.pid) for child in psutil.Process().children(recursive=True)])
                if self._greeting.folder:
                    shutil.rmtree(self._greeting.folder, ignore_errors=True)
            finally:
                os._exit(0)


def _kill(processes: list[Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _KILLING_S
    for process in processes:
        while process.is_alive and time.monotonic() < deadline:
            time.sleep(0.005)


def main() -> None:
    logging.getLogger("ray").setLevel(logging.ERROR)
    link = Link(socket.socket(fileno=int(sys.argv[1])))
    if data := link.receive():
        Driver(link, cloudpickle.loads(data)[0], int(sys.argv[2])).run()


if __name__ == "__main__":
    main()
