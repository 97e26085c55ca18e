"""Small jobs under each framework, with dropout, shuffling and accumulation. Each module is also a script."""

import json
import os
import sys
import threading
from pathlib import Path

from tests.support import local, processes
from tests.support.waiting import until


class Crash(Exception):
    pass


def crash():
    raise Crash


def asked(opened, request):
    """Make an action for a step: an operator's request, which the job will serve at its next boundary."""

    def ask():
        with local.connect(opened[-1].session.settings.location.url) as client:
            request(client)

    def action():
        opened[-1].saver.settle()
        threading.Thread(target=ask).start()
        until(lambda: opened[-1]._boundaries._commands)

    return action


def launched(module, folder, ranks, status=0, **options):
    """Run a module's `main` in new processes. Returns what each rank has last recorded."""
    folder.mkdir(exist_ok=True)
    launcher = [*processes.TORCHRUN, f"--nproc-per-node={ranks}"] if ranks > 1 else [sys.executable]
    command = *launcher, "-m", f"{__name__}.{module}", folder, json.dumps(options)
    processes.run(*command, status=status, cwd=processes.ROOT, env={"OMP_NUM_THREADS": "1"})
    return [json.loads((folder / f"batches-{rank}").read_text()) for rank in range(ranks)]


def record(folder, batches):
    Path(folder, f"batches-{os.environ.get('RANK', 0)}").write_text(json.dumps(batches))
