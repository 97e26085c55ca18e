"""Calls, their errors and their retries, and a job whose coordinator is replaced."""

import asyncio
from dataclasses import replace

import pytest

from ckpt_service import CheckpointError, load
from ckpt_service.errors import DamageError, GoneError, ServiceError, SilenceError
from ckpt_service.protocol.in_process import InProcessTransport
from ckpt_service.protocol.tasks import Tasks
from ckpt_service.protocol.transport import Retry, Service, Stop
from tests.support.counting import Counting, steps_in
from tests.support.local import Checkpointer


class Mortal(Service):
    """The first `deaths` of them end in the middle of a call."""

    def __init__(self, transport, name, births, deaths):
        super().__init__(transport, name, Tasks())
        births.append(self)
        self.number, self.dies = len(births), len(births) <= deaths

    async def answer(self, error=None, after_s=0):
        if self.dies:
            self._end_soon()
        await asyncio.sleep(1000 if self.dies else after_s)
        if error:
            raise error
        return self.number


@pytest.fixture
def start():
    transport = InProcessTransport()
    yield lambda deaths=0, **changes: replace(transport.start(Mortal, "it", [], deaths), **changes)
    for service in transport.services.values():
        service.stop()


def test_errors_keep_our_classes_and_waits_end_at_a_deadline_or_a_stop(start):
    peer, stop = start(), Stop()
    for error, kind, text in ((DamageError("bad"), DamageError, "bad"), (KeyError(1), CheckpointError, "KeyError: 1")):
        with pytest.raises(kind, match=text):
            peer.call(Mortal.answer, error)
    with pytest.raises(SilenceError, match=r"it did not answer within 0\.01 s"):
        asyncio.run(replace(peer, timeout_s=0.01).ask(Mortal.answer, None, 1000))
    stop.set_result(None)
    with pytest.raises(ServiceError, match="the group has ended"):
        replace(peer, stop=stop).call(Mortal.answer, None, 1000)


def test_a_call_goes_to_the_replacement_of_a_service_that_dies(start):
    assert start(deaths=2, retry=Retry.REPLACEMENT).call(Mortal.answer) == 3


@pytest.mark.parametrize(("deaths", "retry"), [(1, Retry.NEVER), (99, Retry.REPLACEMENT)])
def test_a_call_fails_when_it_may_not_be_sent_again(start, deaths, retry):
    with pytest.raises(GoneError, match="it is gone"):
        start(deaths, retry=retry).call(Mortal.answer)


def test_a_job_saves_and_restores_through_one_coordinator_after_another(tmp_path):
    job = Counting()
    with Checkpointer(tmp_path, job.state) as ckpt:
        for step in (1, 2, 3):
            job.step()
            ckpt.save(step).wait()
            ckpt._rank.session.coordinator.endpoint.stop()
        assert (ckpt.restore(step=2).step, job.steps()) == (2, {2})
    assert steps_in(load(tmp_path)) == {2}
