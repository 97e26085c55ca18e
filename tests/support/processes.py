"""Commands run as a user would, and a check that they leave nothing running."""

import functools
import os
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.waiting import until

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "ckpt_service"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
TORCHRUN += ["--local-addr=127.0.0.1"]


@contextmanager
def started(*command, env=None, **options):
    """Everything that the command starts inherits a mark, by which it is found even when orphaned."""
    mark = uuid.uuid4().hex
    # Ray's workers would write their titles over their environments.
    env = {**os.environ, "TEST_MARK": mark, "SPT_NOENV": "1", "RAY_ADDRESS": "local", **(env or {})}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen(list(map(str, command)), env=env, **pipes, **options)

    def marked():
        found = []
        for other in psutil.process_iter():
            with suppress(psutil.Error):
                if other.environ().get("TEST_MARK") == mark:
                    found.append(other)
        return found

    def nothing_is_left():
        return not marked()

    process.descendants = marked
    try:
        yield process
        until(nothing_is_left, 30)
    finally:
        for other in marked():
            with suppress(psutil.Error):
                other.kill()
        process.communicate()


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

    return outside
