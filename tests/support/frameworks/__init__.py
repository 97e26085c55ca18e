"""Small jobs under each framework, with dropout, shuffling and accumulation."""

import importlib
import json
import os
import threading
from pathlib import Path

from ckpt_service.rank.rolling_back.spikes import SpikeJudge
from tests.support import forks, local
from tests.support.ports import free_port
from tests.support.waiting import until

_PRELOADED = [f"{__name__}.{job}" for job in ("trainer", "lightning_job", "accelerate_job", "titan_job", "dcp_job")]
_PRELOADED += ["ckpt_service.integrations.transformers", "ckpt_service.integrations.dcp"]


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


def rollbacks(batches):
    """List the steps from which and to which a job has gone back, each with the batches since."""
    steps = [batch[0] for batch in batches]
    return [(steps[at - 1], steps[at] - 1, batches[at:]) for at in range(1, len(steps)) if steps[at] < steps[at - 1]]


def noted_readings(monkeypatch):
    """Collect by step the values that are judged for a spike."""
    readings = {}
    is_spike = SpikeJudge.is_spike

    def noting(judge, step, value):
        readings[step] = value
        return is_spike(judge, step, value)

    monkeypatch.setattr(SpikeJudge, "is_spike", noting)
    return readings


def on_ranks(ranks, function, *args):
    """Call a function in new processes, with torchrun's variables. Returns their statuses."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": 0}
    shared |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    envs = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)] if ranks > 1 else [{}]
    envs = [{name: str(value) for name, value in env.items()} for env in envs]
    return forks.statuses_of(function, *args, envs=envs, preload=_PRELOADED)


def launched(module, folder, ranks, status=0, **options):
    """Run a module's `main` on ranks. Returns what each has last recorded."""
    folder.mkdir(exist_ok=True)
    statuses = on_ranks(ranks, _main, module, str(folder), options)
    # A rank may see the other's death just before its own.
    assert status in statuses and set(map(bool, statuses)) == {bool(status)}, statuses
    return [json.loads((folder / f"batches-{rank}").read_text()) for rank in range(ranks)]


def _main(module, folder, options):
    importlib.import_module(f"{__name__}.{module}").main(folder, **options)


def record(folder, batches):
    Path(folder, f"batches-{os.environ.get('RANK', 0)}").write_text(json.dumps(batches))
