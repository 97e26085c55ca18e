"""Tune's own trainable in this process, with the test in the place of its driver, so that each order can be played."""

import shutil
from pathlib import Path

import pytest
from ray import tune
from ray.train._internal.session import get_session, shutdown_session
from ray.train._internal.storage import StorageContext
from ray.tune.result import RESULT_DUPLICATE
from ray.tune.trainable import wrap_function

from ckpt_service import CheckpointError, Keep, Schedule, list_checkpoints, ray_train
from ckpt_service.actors.ray_train import opening
from ckpt_service.storage.run import Run
from ckpt_service.storage.run.pruning import prune
from ckpt_service.storage.stores import Location
from tests.support import local
from tests.support.cluster.trials import Climber, rates_in
from tests.support.offline import report_of


class Crash(Exception):
    pass


def loop(config):
    job = Climber(config["lr"])
    with ray_train.checkpointer(job.state, schedule=Schedule(every_steps=2), **config.get("options", {})) as ckpt:
        config.get("before_restore", lambda: None)()
        step = ckpt.restore().step
        while step < config.get("steps", 100):
            step += 1
            metrics = job.step()
            if step == config.get("crashes_at"):
                ckpt.save(step, metrics=metrics).wait()
                raise Crash
            ckpt.step(step, metrics)
            if step in config.get("reports_at", ()):
                tune.report({"score": -step})


class Trial:
    """Only one can run at a time."""

    def __init__(self, folder, name):
        self.storage = StorageContext(str(folder), "experiment", trial_dir_name=name)
        self.folder = Path(self.storage.trial_fs_path)
        self.url = str(self.folder / "ckpt-service")
        self.saved = []

    def run(self, results=None, given=None, function=loop, **config):
        """Stop it after so many results, or let it end. Returns those."""
        trainable = wrap_function(function)({"lr": 1} | config, storage=self.storage)
        found = []
        try:
            if given:
                trainable.restore(given)
            while len(found) != results and RESULT_DUPLICATE not in (result := trainable.train()):
                found.append(result)
                if result.get("should_checkpoint"):
                    self.saved.append(trainable.save().checkpoint)
        finally:
            thread = get_session().training_thread
            trainable.stop()
            assert not thread.is_alive()
        return found

    def steps(self):
        return [info.step for info in list_checkpoints(self.url)]


@pytest.fixture
def trials(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TUNE_DISABLE_RESOURCE_CHECKS", "1")  # which would stay in this process
    monkeypatch.setattr("ray.train._internal.storage._get_ray_train_session_dir", lambda: str(tmp_path / "staging"))
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr("ray.train._internal.session._ERROR_FETCH_TIMEOUT", 0)
    monkeypatch.setattr("ray.train._internal.session._RESULT_FETCH_TIMEOUT", 0.01)
    monkeypatch.setattr(opening, "RayTransport", lambda: local.TRANSPORT)
    yield Trial(tmp_path, "first"), Trial(tmp_path, "second")
    shutdown_session()


def column(results, name):
    return [result.get(name) for result in results]


def test_each_save_is_a_result_and_a_paused_trial_goes_on_from_the_last(trials):
    trial, _ = trials
    assert column(trial.run(2), "height") == [2, 4]
    assert trial.steps() == [2, 4]
    assert column(trial.run(given=trial.saved[-1], steps=8), "step") == [6, 8]
    assert [len(rates_in(one)) for one in trial.saved] == trial.steps() == [2, 4, 6, 8]
    assert report_of(trial.url)["failures"] == []


def test_a_trial_that_tune_stops_leaves_no_snapshot_in_memory(trials):
    def function(config):
        job = Climber(1)
        with ray_train.checkpointer(job.state, schedule=Schedule(every_steps=100, memory_every_steps=1)) as ckpt:
            for step in range(1, 100):
                ckpt.step(step, job.step())
                assert local.keepers(trial.url)
                tune.report({"score": step})

    trial, _ = trials
    assert column(trial.run(2, function=function), "score") == [1, 2]
    assert local.keepers(trial.url) == []


@pytest.mark.parametrize("crashes_at", [2, 4])
def test_a_commit_that_tune_has_missed_is_restored_and_reported(trials, crashes_at):
    trial, _ = trials
    with pytest.raises(Crash):
        trial.run(crashes_at=crashes_at)
    trial.run(given=next(reversed(trial.saved), None), steps=6)
    assert [len(rates_in(one)) for one in trial.saved] == trial.steps() == [2, 4, 6]


def test_what_tune_drops_is_deleted_and_what_it_holds_is_not(trials):
    trial, _ = trials
    trial.run(4)
    for index in (1, 2):
        shutil.rmtree(trial.saved[index].path)
    trial.run(1, given=trial.saved[-1], options={"keep": Keep(last=1, every_steps=6)})
    assert trial.steps() == [2, 6, 8, 10]
    shutil.rmtree(trial.saved[3].path)
    prune(Run(Location.of(trial.url).open()), Keep(last=1))
    assert trial.steps() == [2, 10]


def test_a_pointer_goes_with_its_experiment_and_a_copy_of_it_names_the_original(trials, tmp_path):
    trial, _ = trials
    trial.run(1)
    assert rates_in(trial.saved[0].to_directory(str(tmp_path / "checkpoint_000007"))) == [1, 1]
    (tmp_path / "experiment").rename(tmp_path / "moved")
    assert rates_in(tmp_path / "moved/first/checkpoint_000000") == [1, 1]


@pytest.mark.usefixtures("no_save_is_deferred")
def test_a_loop_that_reports_makes_the_only_results_and_they_carry_the_checkpoints(trials):
    trial, _ = trials
    results = trial.run(3, reports_at={2, 3, 7})
    assert column(results, "score") == [-2, -3, -7]
    assert column(results, "checkpoint_step") == [2, None, 6]
    assert trial.steps() == [2, 6]
    results = trial.run(given=trial.saved[-1], steps=10)
    assert [(one["score"], one["step"]) for one in results] == [(-7, 10)]
    assert [len(rates_in(one)) for one in trial.saved] == [2, 6, 10]


def test_a_checkpoint_with_no_metrics_waits_for_a_score_that_is_returned_though_nothing_is_closed(trials):
    def function(config):
        job = Climber(1)
        ckpt = ray_train.checkpointer(job.state)
        for step in (1, 2):
            job.step()
            ckpt.save(step)
        return {"score": 7}

    trial, _ = trials
    assert [(one["score"], one["checkpoint_step"]) for one in trial.run(function=function)] == [(7, 2)]
    assert rates_in(trial.saved[0]) == [1, 1]
    assert local.TRANSPORT.names(local.names.coordinator_prefix(trial.url)) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tune.report({}, checkpoint=tune.Checkpoint(Path.cwd())), "give tune.report only metrics"),
        (lambda: ray_train.checkpointer({"epoch": 1}, validation=True), "only a TorchTrainer validates"),
    ],
)
def test_what_a_trial_cannot_do_is_refused(trials, call, message):
    with pytest.raises(CheckpointError, match=message):
        trials[0].run(before_restore=call)


@pytest.fixture
def pair(trials):
    """A donor at step 2, and a trial that is further on."""
    donor, clone = trials
    donor.run(1, lr=8)
    clone.run(3, lr=1)
    return donor, clone


def test_a_clone_takes_its_donor_once_and_keeps_its_own_learning_rate(pair):
    donor, clone = pair
    with pytest.raises(Crash):
        clone.run(given=donor.saved[0], lr=16, crashes_at=3)
    assert column(clone.run(2, given=donor.saved[0], lr=16), "step") == [3, 4]
    assert column(clone.run(1, given=clone.saved[-1], lr=16), "step") == [6]
    assert rates_in(clone.saved[-1]) == [8, 8, 16, 16, 16, 16]
    assert [info.step for info in list_checkpoints(clone.url)] == [2, 4, 6, 3, 4, 6]


def test_a_clone_that_ends_before_its_first_save_takes_its_donor_again(pair):
    donor, clone = pair
    assert clone.run(given=donor.saved[0], lr=16, steps=3) == []
    clone.run(1, given=donor.saved[0], lr=16)
    assert rates_in(clone.saved[-1]) == [8, 8, 16, 16]


def test_a_trial_can_be_cloned_twice_from_one_checkpoint(pair):
    donor, clone = pair
    clone.run(1, given=donor.saved[0], lr=16)
    clone.run(1, given=donor.saved[0], lr=4)
    assert rates_in(clone.saved[-1]) == [8, 8, 4, 4]


def test_an_experiment_that_is_restored_from_before_a_cloning_undoes_it(pair):
    donor, clone = pair
    own = clone.saved[-1]
    clone.run(1, given=donor.saved[0], lr=16)
    clone.run(1, given=own, lr=1)
    assert rates_in(clone.saved[-1]) == [1] * 8


def test_the_donors_checkpoint_stays_until_the_clone_has_restored_it(trials):
    def drop():
        shutil.rmtree(donor.saved[0].path)
        prune(Run(Location.of(donor.url).open()), Keep(last=1))

    donor, clone = trials
    donor.run(2, lr=8)
    clone.run(1, given=donor.saved[0], before_restore=drop)
    assert rates_in(clone.saved[-1]) == [8, 8, 1, 1]
    prune(Run(Location.of(donor.url).open()), Keep(last=1))
    assert donor.steps() == [4]


def test_a_donor_that_tune_has_just_deleted_is_an_error(pair):
    def late(config):
        shutil.rmtree(donor.saved[0].path)
        loop(config)

    donor, clone = pair
    with pytest.raises(CheckpointError, match=r"Raise CheckpointConfig\(num_to_keep"):
        clone.run(given=donor.saved[0], function=late)
