"""A job that takes a run over says so if the job before it seems to be alive, and only then."""

import time

import pytest

from ckpt_service.storage.run import Run
from ckpt_service.storage.run.record import Ending, JobRecord, Sample, Stretch, read_record, write_record
from ckpt_service.storage.stores import Location
from tests.support import logs
from tests.support.local import Checkpointer
from tests.support.waiting import until


def warnings_of_a_new_job(url, **options):
    """Those that are logged by the time that it is built, and any later ones."""
    with logs.captured() as warnings, Checkpointer(url, {"step": 0}, **options):
        at_once = list(warnings)
    assert warnings == at_once
    return warnings


def test_a_job_that_takes_over_a_live_run_warns_and_a_reader_does_not(tmp_path):
    with Checkpointer(tmp_path, {"step": 0}):
        until(lambda: read_record(Run(Location.of(tmp_path).open()), 1))
        assert warnings_of_a_new_job(tmp_path, read_only=True) == []
        (warning,) = warnings_of_a_new_job(tmp_path)
    assert f"{tmp_path} from job 1, which was running" in warning and "read_only=True" in warning


def test_a_restart_after_a_clean_end_or_a_failure_gives_no_warning(tmp_path):
    assert warnings_of_a_new_job(tmp_path) == []
    assert warnings_of_a_new_job(tmp_path) == []
    with pytest.raises(ZeroDivisionError), Checkpointer(tmp_path, {"step": 0}):
        raise ZeroDivisionError
    assert warnings_of_a_new_job(tmp_path) == []


@pytest.mark.parametrize(
    ("age_s", "ending", "warns"),
    [
        pytest.param(3600, None, False, id="lost long ago"),
        pytest.param(-3600, None, True, id="with a clock that is ahead"),
        pytest.param(-3600, Ending.FAILED, False, id="killed after it had recorded a failure"),
        pytest.param(-3600, Ending.PREEMPTED, False, id="killed as it was ending on a signal"),
        pytest.param(-3600, Ending.RESIZED, True, id="changing its size"),
    ],
)
def test_a_job_that_never_wrote_its_last_record(tmp_path, age_s, ending, warns):
    warnings_of_a_new_job(tmp_path)
    at = time.time() - age_s
    record = JobRecord(1, at, at, stretches=[Stretch(1, [Sample(at, 7, 0.0)], ending=ending)])
    write_record(Run(Location.of(tmp_path).open()), 1, record.encode())
    assert ["at step 7" in warning for warning in warnings_of_a_new_job(tmp_path)] == [True] * warns
