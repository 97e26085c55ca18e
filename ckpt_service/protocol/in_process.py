"""The transport that runs each service on a thread of this process."""

import asyncio
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any

from ckpt_service.errors import GoneError
from ckpt_service.protocol.transport import DisconnectedError, Endpoint, Transport


class InProcessTransport(Transport):
    def __init__(self) -> None:
        super().__init__()
        self.services: dict[str, _Thread] = {}
        self._lock = threading.Lock()

    @property
    def node(self) -> str:
        return "this process"

    def names(self, prefix: str) -> list[str]:
        return [name for name, thread in self.services.items() if name.startswith(prefix) and not thread.has_ended]

    def _start(self, kind: Callable[..., Any], name: str, args: tuple[Any, ...]) -> Endpoint:
        with self._lock:
            live = {name: thread for name, thread in self.services.items() if not thread.has_ended}
            self.services = live | {name: live.get(name) or _Thread(lambda: kind(self, name, *args))}
            return self.services[name]

    def find(self, name: str) -> Endpoint:
        thread = self.services.get(name)
        if thread is None or thread.has_ended:
            raise GoneError(f"no service is called {name}")
        return thread


class _Thread:
    """Implements `Endpoint`."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self.has_ended = False
        self._lock = threading.Lock()
        self._calls: set[futures.Future[Any]] = set()
        started: futures.Future[Any] = futures.Future()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(build, started)], daemon=True)
        self._thread.start()
        self.service = started.result()

    def send(self, method: str, args: tuple[Any, ...]) -> futures.Future[Any]:
        answer: futures.Future[Any] = futures.Future()
        with self._lock:
            if not self.has_ended:
                self._calls.add(answer)
                asyncio.run_coroutine_threadsafe(self._answer(answer, method, args), self._loop)
                return answer
        answer.set_exception(DisconnectedError("it has ended"))
        return answer

    def stop(self) -> None:
        self.send("exit", ())
        self._thread.join()

    async def _serve(self, build: Callable[[], Any], started: futures.Future[Any]) -> None:
        self._loop = asyncio.get_running_loop()
        self._exiting = asyncio.Event()
        try:
            service = build()
            started.set_result(service)
        except Exception as error:
            started.set_exception(error)
            return
        await self._exiting.wait()
        with self._lock:
            self.has_ended = True
        while self._calls:
            self._calls.pop().set_exception(DisconnectedError("it has ended"))
        await service.exit()

    async def _answer(self, answer: futures.Future[Any], method: str, args: tuple[Any, ...]) -> None:
        if method == "exit":
            self._exiting.set()
            return
        result = None
        failure = None
        try:
            result = await getattr(self.service, method)(*args)
        except Exception as error:
            failure = error
        if answer not in self._calls:
            return
        self._calls.remove(answer)
        if failure:
            answer.set_exception(failure)
        else:
            answer.set_result(result)
