"""Commands run as a user would, and a check that they leave nothing running."""

import functools
import os
import subprocess
import sys
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.waiting import until

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "ckpt_service"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
TORCHRUN += ["--local-addr=127.0.0.1"]
# Such tests take turns. Two clusters of several nodes starve each other, until Ray gives up on a raylet's start.
starts_a_cluster = pytest.mark.xdist_group("clusters")


@contextmanager
def marking():
    """Give an environment with a mark, and a function that finds all who have inherited that, even when orphaned."""
    mark = uuid.uuid4().hex

    def marked():
        found = []
        for other in psutil.process_iter():
            with suppress(psutil.Error):
                if other.environ().get("TEST_MARK") == mark:
                    found.append(other)
        return found

    def nothing_is_left():
        return not marked()

    try:
        # Ray's workers would write their titles over their environments.
        yield {**os.environ, "TEST_MARK": mark, "SPT_NOENV": "1", "RAY_ADDRESS": "local"}, marked
        until(nothing_is_left, 30)
    finally:
        for other in marked():
            with suppress(psutil.Error):
                other.kill()


@contextmanager
def started(*command, env=None, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with ExitStack() as after_the_kills, marking() as (marked, descendants):
        process = subprocess.Popen(list(map(str, command)), env=marked | (env or {}), **pipes, **options)
        after_the_kills.callback(process.communicate)
        process.descendants = descendants
        yield process


def run(*command, status=0, **options):
    with started(*command, **options) as process:
        out, err = process.communicate()
    assert process.returncode == status, f"{out}\n{err}"
    return subprocess.CompletedProcess(command, status, out, err)


def in_a_process_of_its_own(test):
    """For a test that starts a cluster. Its fixtures are passed as strings."""

    @functools.wraps(test)
    def outside(**fixtures):
        arguments = {name: str(value) for name, value in fixtures.items()}
        code = f"import tests.conftest, {test.__module__} as m; m.{test.__name__}.__wrapped__(**{arguments!r})"
        run(sys.executable, "-c", code)

    return starts_a_cluster(outside)
