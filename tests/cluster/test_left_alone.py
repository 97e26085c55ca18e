"""A language model on three ranks under torchrun, with the options of "Leaving a run alone" and no person."""

import re
import socket

import pytest

from tests.support.cluster import bad_week
from tests.support.cluster.elastic_torchrun import NEW_STORES
from tests.support.offline import command, report_of
from tests.support.processes import TORCHRUN, run, starts_a_cluster

HOST = socket.gethostname()


def trained(folder, *options):
    """Give the final loss on held-out text, the job's log, and the run's report."""
    folder.mkdir()
    launch = *TORCHRUN, "--nproc-per-node=3", "--max-restarts=2"
    log = run(*launch, bad_week.__file__, folder, *options, env=NEW_STORES | {"CUDA_VISIBLE_DEVICES": ""}).stderr
    print(command("report", folder / "run", "--html", folder / "report.html"))
    return float((folder / "loss").read_text()), log, report_of(folder / "run")


@pytest.mark.soak
@pytest.mark.timeout(1200)
@starts_a_cluster
def test_a_run_gets_through_a_nan_a_spike_damage_a_hang_and_a_kill_and_a_calm_one_hears_of_none(tmp_path):
    calm_loss, log, report = trained(tmp_path / "calm", "--calm")
    assert [report[name] for name in ("rollbacks", "hangs", "failures", "damaged", "divergences")] == [[]] * 5
    assert (report["repeated_steps"], report["parts"]["hung"]) == (0, 0)
    assert not re.search("went back|no step has ended", log)

    loss, log, report = trained(tmp_path / "bad")
    print(f"held-out loss: {loss:.4f}, and {calm_loss:.4f} in the calm run")
    assert loss == pytest.approx(calm_loss, rel=0.03) and calm_loss < 2.1
    nan, spike = (one["cause"] for one in report["rollbacks"])
    assert re.match(r"went back to step 4\d, since step 5\d has diverged, with NaN .* in model.head.weight", nan)
    assert re.match(r"went back to step 10\d, since loss has spiked after step 1[23]\d", spike)
    (damaged,) = report["damaged"]
    assert 120 <= damaged["step"] < 130 and "rank-00001-00000.data is damaged" in damaged["cause"]
    (hang,) = report["hangs"]
    assert (hang["ranks"], hang["hosts"], hang["step"]) == ([2], [HOST], bad_week.HANG_STEP)
    assert hang["cause"].endswith("in wait_with_the_gil") and hang["cause"] in log
    blamed = [(one["fate"], one["rank"], one["host"], one["signal"]) for one in report["failures"]]
    assert blamed == [("hung", 2, HOST, None), ("died", 1, HOST, "SIGKILL")]
    assert [job["stretches"][0]["tier"] for job in report["jobs"]] == [None, "memory", "memory"]
    assert report["parts"]["hung"] >= 30
