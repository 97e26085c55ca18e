"""A transport for several ranks whose services all run on threads of one actor, which stays up between tests.

Starting a coordinator and the keepers as actors of their own takes seconds.
"""

import asyncio
import functools
from dataclasses import dataclass

import ray

from ckpt_service.actors.runtime.transport import Actor
from ckpt_service.protocol.coordinator.saving import tier_save
from ckpt_service.protocol.in_process import InProcessTransport
from ckpt_service.protocol.transport import Transport


@ray.remote(num_cpus=0, max_concurrency=1 << 16)
class _Host:
    def __init__(self):
        self._transport, self._endpoints = InProcessTransport(), {}

    async def locate(self, method, *args):
        endpoint = getattr(self._transport, method)(*args)
        self._endpoints[id(endpoint)] = endpoint
        return id(endpoint)

    async def names(self, prefix):
        return self._transport.names(prefix)

    async def send(self, key, method, args):
        return await asyncio.wrap_future(self._endpoints[key].send(method, args))

    async def stop(self, key):
        await asyncio.to_thread(self._endpoints[key].stop)

    async def wait_for_small_saves(self, seconds):
        tier_save._SMALL_S = seconds


@functools.cache
def _host():
    return Actor(_Host.options(name="services", get_if_exists=True, lifetime="detached").remote())


def wait_for_small_saves(seconds):
    _host().send("wait_for_small_saves", (seconds,)).result()


@dataclass(frozen=True)
class _Hosted:
    key: int

    def send(self, method, args):
        return _host().send("send", (self.key, method, args))

    def stop(self):
        _host().send("stop", (self.key,)).result()


class HostedTransport(Transport):
    node = InProcessTransport().node

    def names(self, prefix):
        return _host().send("names", (prefix,)).result()

    def _start(self, kind, name, args):
        return self._locate("_start", kind, name, args)

    def find(self, name):
        return self._locate("find", name)

    def _locate(self, *call):
        return _Hosted(_host().send("locate", call).result())
