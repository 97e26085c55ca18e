"""A rank loses Ray at the moment when it joins a save."""

from concurrent.futures import Future

import pytest

from ckpt_service import list_checkpoints, load
from ckpt_service.errors import ServiceError
from ckpt_service.storage.stores.location import Location
from tests.faults.job import Job, check_loaded


class LosesItsJoin:
    """Stands in for a session's transport and its coordinator. The next join starts an outage, and gets no answer."""

    def __init__(self, session, does_arrive):
        self._endpoint, self._does_arrive = session.coordinator.endpoint, does_arrive
        self.node, self.outage, self.outages = session.node, None, 0
        session.transport = session.coordinator.route.endpoint = self
        self.stop = self._endpoint.stop

    def send(self, method, args):
        if method != "join_save" or self.outages:
            return self._endpoint.send(method, args)
        if self._does_arrive:
            self._endpoint.send(method, args).result(10)
        self.outage, self.outages = "Ray's head is gone", 1
        (lost := Future()).set_exception(ServiceError(self.outage))
        return lost

    def reconnect(self, stop):
        self.outage = None


@pytest.mark.parametrize("does_arrive", [False, True], ids=["the call is lost", "its answer is lost"])
@pytest.mark.parametrize("step", [1, 2], ids=["the same step again", "the next step"])
def test_the_rank_joins_again_after_the_outage_and_the_save_commits_once(tmp_path, does_arrive, step):
    with Job(Location.of(tmp_path), join_timeout_s=20, timeout_s=30) as job:
        first = job.open().save(1)
        fault = LosesItsJoin(job._sessions[1], does_arrive)
        second = job.save(step)
        assert fault.outages == 1 and second.path != first.path
        check_loaded(load(second.path), step)
        job.save(3)
    assert [info.step for info in list_checkpoints(tmp_path)][-2:] == [step, 3]
    check_loaded(load(first.path), 1)
