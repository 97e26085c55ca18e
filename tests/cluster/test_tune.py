"""A real Tuner, with its schedulers. tests/protocol/test_trials.py plays the orders of events that are rare here."""

from pathlib import Path

import pyarrow.fs
import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler, HyperBandScheduler, PopulationBasedTraining

from ckpt_service import list_checkpoints
from tests.support.cluster.trials import rates_in, trial
from tests.support.offline import report_of
from tests.support.stores import s3

pytestmark = [pytest.mark.slow, pytest.mark.soak, pytest.mark.usefixtures("nothing_left")]


def fit(folder, rates, config, run=None, function=trial, **options):
    """Gives the results in the order of `rates`."""
    run = {"name": "tried", "storage_path": str(folder), "verbose": 0} | (run or {})
    space = {"lr": tune.grid_search(rates), "folder": str(folder)} | config
    options = tune.TuneConfig(metric="height", mode="max", **options)
    results = tune.Tuner(function, param_space=space, tune_config=options, run_config=tune.RunConfig(**run)).fit()
    return sorted(results, key=lambda result: result.metrics["trial_id"])


def steps_of(result):
    return [info.step for info in list_checkpoints(f"{result.path}/ckpt-service")]


def doubling(**options):
    """The clone gets twice its donor's rate."""
    return PopulationBasedTraining(
        time_attr="step",
        hyperparam_mutations={"lr": tune.uniform(1, 2)},
        resample_probability=0,
        perturbation_factors=(2, 2),
        quantile_fraction=0.5,
        **options,
    )


@pytest.mark.parametrize(("reports", "reuses"), [(False, True), (True, False)], ids=["reused", "reporting"])
def test_a_synchronous_population_clones_its_best_trial(tmp_path, reports, reuses):
    config = {"steps": 6, "reports": reports}
    run = {"checkpoint_config": tune.CheckpointConfig(num_to_keep=2)}
    scheduler = doubling(perturbation_interval=4, synch=True)
    clone, donor = fit(tmp_path, [1, 8], config, run, scheduler=scheduler, reuse_actors=reuses)
    assert rates_in(donor.checkpoint) == [8] * 6
    assert rates_in(clone.checkpoint) == [8] * 4 + [16] * 2
    for result in (clone, donor):
        assert (result.error, result.metrics["began"]) == (None, 4)
        assert steps_of(result) == [len(rates_in(checkpoint)) for checkpoint, _ in result.best_checkpoints]
        assert report_of(f"{result.path}/ckpt-service")["failures"] == []


def test_an_asynchronous_population_clones_and_the_clone_resumes_from_its_own_after_a_kill(tmp_path):
    """The trials take turns. The worse is at step 8 when it is cloned from the other's step 4."""
    config = {"steps": 6, "with rate 1": {"steps": 8}, "with rate 16": {"dies_at": 5}}
    run = {"failure_config": tune.FailureConfig(1)}
    function = tune.with_resources(trial, {"cpu": 8})
    clone, donor = fit(tmp_path, [1, 8], config, run, function, scheduler=doubling(perturbation_interval=4))
    assert (clone.metrics["began"], rates_in(clone.checkpoint)) == (5, [8] * 4 + [16] * 2)
    assert rates_in(donor.checkpoint) == [8] * 6


def test_a_killed_trial_on_s3_resumes_from_a_commit_that_tune_has_missed(tmp_path, s3_server):
    files = pyarrow.fs.S3FileSystem(
        access_key=s3.KEY, secret_key=s3.SECRET, endpoint_override=s3_server.endpoint, region="us-east-1"
    )
    run = {"storage_path": f"{s3.BUCKET}/{tmp_path.name}", "storage_filesystem": files}
    run |= {"failure_config": tune.FailureConfig(1), "checkpoint_config": tune.CheckpointConfig(num_to_keep=2)}
    (result,) = fit(tmp_path, [1], {"steps": 8, "dies_at": 5}, run)
    assert (result.metrics["began"], result.metrics["training_iteration"]) == (5, 5)
    assert rates_in(result.checkpoint) == [1] * 8
    kept = list_checkpoints(f"s3://{result.path}/ckpt-service", storage_options=s3_server.options)
    assert [info.step for info in kept] == [metrics["step"] for _, metrics in result.best_checkpoints] == [6, 8]


def test_a_restored_tuner_resumes_a_trial_that_has_failed(tmp_path):
    (failed,) = fit(tmp_path, [1], {"steps": 8, "dies_at": 5})
    assert failed.error and len(rates_in(failed.checkpoint)) == 4
    (result,) = tune.Tuner.restore(str(Path(failed.path).parent), trial, resume_errored=True).fit()
    assert (result.error, result.metrics["began"], rates_in(result.checkpoint)) == (None, 5, [1] * 8)


def test_asha_stops_a_trial_at_the_step_of_its_rung(tmp_path):
    scheduler = ASHAScheduler(time_attr="step", grace_period=2, max_t=8, reduction_factor=2)
    run = {"checkpoint_config": tune.CheckpointConfig(num_to_keep=1)}
    options = {"scheduler": scheduler, "max_concurrent_trials": 1, "reuse_actors": True}
    good, bad = fit(tmp_path, [8, 1], {"steps": 1000}, run, **options)
    assert (rates_in(good.checkpoint), steps_of(good)) == ([8] * 8, [8])
    assert (rates_in(bad.checkpoint), steps_of(bad)) == ([1] * 2, [2])


def test_hyperband_pauses_trials_and_the_best_goes_on(tmp_path):
    """The first two fill a bracket that has no halving."""
    scheduler = HyperBandScheduler(max_t=2, reduction_factor=2)
    *_, bad, good = fit(tmp_path, [2, 4, 1, 8], {"steps": 1000}, scheduler=scheduler)
    assert (rates_in(bad.checkpoint), rates_in(good.checkpoint)) == ([1] * 2, [8] * 4)
