"""Four ranks on two real Ray nodes, each of which has a speaker."""

import os
import signal

import pytest
import ray
import torch

from ckpt_service import list_checkpoints, load
from ckpt_service.actors.runtime.transport import NAMESPACE
from ckpt_service.protocol.names import COORDINATOR
from ckpt_service.rank.saving.states import SaveState
from tests.support.cluster.nodes import Nodes, actor_named, crash
from tests.support.processes import in_a_process_of_its_own
from tests.support.ranks import Rank
from tests.support.waiting import until


@ray.remote(num_cpus=0, resources={"slot": 0.5})
class Trainer:
    def start(self, number, folder):
        self._rank = Rank(number, 4, "cpu", folder)
        self._session = self._rank.ckpt._rank.session

    def begin_save(self, step):
        self._rank.use({"weights": torch.full((4,), step)})
        self._pending = self._rank.ckpt.save(step)

    def await_ticket(self):
        assert self._pending._job.wait_past(SaveState.JOINING, 100) and self._pending._job.ticket

    def await_commit(self):
        return self._pending.wait().path

    def speaker(self):
        return self._session.joined.speaker

    def knows(self):
        keeper = self._session.keeper
        return self._session.joined.coordinator_id, keeper.name, keeper.is_alive and keeper.process.pid

    def close(self):
        self._rank.ckpt.close()


def methods_spoken(keeper):
    """Runs in a keeper."""
    return {method for _, method in keeper._gathering._rounds}


@pytest.mark.soak
@in_a_process_of_its_own
def test_saves_go_on_when_a_speaker_is_frozen_or_killed_and_when_the_coordinator_is(tmp_path):
    def on_all(method, *args):
        return ray.get([getattr(trainer, method).remote(*args) for trainer in trainers])

    def save(step, after_the_join=lambda: None):
        on_all("begin_save", step)
        on_all("await_ticket")
        after_the_join()
        (path,) = set(on_all("await_commit"))
        assert load(path)["weights"].tolist() == [step] * 4

    def spoken_by(keeper):
        return ray.get(ray.get_actor(keeper, NAMESPACE).__ray_call__.remote(methods_spoken))

    with Nodes(2):
        trainers = [Trainer.remote() for _ in range(4)]
        ray.get([trainer.start.remote(number, tmp_path) for number, trainer in enumerate(trainers)])
        speakers = on_all("speaker")
        assert len(set(speakers)) == 2 and {speaker.ranks for speaker in speakers} == {2}
        save(1)
        assert all("join_save" in spoken_by(speaker.keeper) for speaker in speakers)

        first_id, first_keeper, pid = on_all("knows")[0]
        os.kill(pid, signal.SIGSTOP)
        save(2, lambda: os.kill(pid, signal.SIGCONT))

        os.kill(pid, signal.SIGKILL)
        until(lambda: (known := on_all("knows")[0])[1] != first_keeper and known[2])
        save(3)
        save(4)
        assert "join_save" in spoken_by(on_all("knows")[0][1])

        crash(actor_named(COORDINATOR))
        until(lambda: first_id not in [known[0] for known in on_all("knows")])
        save(5)
        on_all("close")
    assert [info.step for info in list_checkpoints(f"{tmp_path}/run")] == [1, 2, 3, 4, 5]
