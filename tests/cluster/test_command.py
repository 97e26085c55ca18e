"""The command and the examples, run as a user would."""

import json
import re
import signal
import sys

import pytest
import torch
from click.testing import CliRunner

from ckpt_service import Checkpointer, list_checkpoints, load
from ckpt_service.cli.main import main
from tests.support.processes import COMMAND, ROOT, run, started

TASK = """
import torch

class Count:
    def __init__(self, by):
        self.by = by

    def setup(self, ctx):
        print("a worker's own output")
        return {"total": torch.zeros(1)}

    def step(self, ctx):
        ctx.state["total"] += self.by
        return {"total": ctx.state["total"]}
"""


@pytest.mark.slow
def test_the_demo_resumes_on_three_workers_rolls_back_and_recovers_from_a_kill(tmp_path):
    out = run(*COMMAND, "demo", tmp_path, "--steps=20").stdout
    checkpoints = list_checkpoints(tmp_path)
    assert "raylet" not in out and "pid=" not in out
    assert "resumed at step 20: all 112 weight and optimizer tensors are bit-identical" in out
    assert re.search(r"rolled back by itself from step (2[789]|30) to step 2[0-4],", out)
    assert re.search(r"recovered at step 3[234] on 2 workers, from memory, in .* steps lost: [012]\n", out)
    assert {(info.step, info.world_size) for info in checkpoints} >= {(20, 2), (30, 3)}
    assert checkpoints[-1].step == 40
    assert checkpoints[-1].metrics["loss"] < checkpoints[0].metrics["loss"] < 4


@pytest.mark.slow
@pytest.mark.soak
def test_run_takes_a_file_or_a_module_and_resumes(tmp_path):
    (tmp_path / "counting.py").write_text(TASK)
    common = ["--set", "by=2", "--no-gpu", "--every-steps=2"]
    first = run(*COMMAND, "run", "run", "counting.py:Count", "--steps=3", *common, cwd=tmp_path)
    assert first.stdout == f"step 3 is at {list_checkpoints(tmp_path / 'run')[-1].path}  total=6\n"
    second = run(*COMMAND, "run", "run", "counting:Count", "--steps=5", "--json", *common, cwd=tmp_path)
    result = json.loads(second.stdout)
    assert (result["restored"]["step"], result["step"], result["metrics"]) == (3, 5, {"total": 10})


@pytest.mark.slow
def test_run_saves_when_every_process_is_signalled_and_ends_by_the_signal(tmp_path):
    (tmp_path / "counting.py").write_text(TASK)
    arguments = "run", "run", "counting.py:Count", f"--steps={10**9}", "--set=by=1", "--no-gpu", "--workers=2", "--json"
    with started(*COMMAND, *arguments, cwd=tmp_path) as job:
        next(line for line in job.stderr if "started a new run" in line)
        for process in job.descendants():
            process.terminate()
        result = json.loads(job.communicate(timeout=60)[0])
    assert (job.returncode, result["stopped"], result["recoveries"]) == (-signal.SIGTERM, True, [])
    assert load(tmp_path / "run")["total"].item() == result["step"]


def test_ls_prints_users_text_as_text(cluster, tmp_path):
    with Checkpointer(tmp_path, {"weights": torch.ones(500)}) as ckpt:
        path = ckpt.save(7, metrics={"[red]\x1b[2J": float("nan")}).wait().path
    header, row = CliRunner().invoke(main, ["ls", str(tmp_path)]).stdout.splitlines()
    assert header.split() == ["STEP", "KIND", "RANKS", "SIZE", "SAVED", "METRICS", "PATH"]
    assert row.split()[:5] + row.split()[7:] == ["7", "sharded", "1", "2.0", "kB", r"[red]\x1b[2J=nan", path]
    (listed,) = json.loads(CliRunner().invoke(main, ["ls", str(tmp_path), "--json"]).stdout)
    assert (listed["step"], listed["metrics"]) == (7, {"[red]\x1b[2J": "nan"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ls", "s3://no-such-bucket/run"], "the bucket does not exist"),
        (["run", "run", "Task", "--steps=1"], "module:Name or file.py:Name"),
        (["run", "run", "absent.py:Task", "--steps=1"], "there is no file"),
        (["run", "run", "absent:Task", "--steps=1"], "there is no module absent"),
        (["run", "run", "tests.support.cluster.tasks:Absent", "--steps=1"], "defines no class or function Absent"),
        (
            ["run", "run", "tests.support.cluster.tasks:Task", "--steps=1", "--set", "x=1"],
            "unexpected keyword argument 'x'",
        ),
    ],
)
def test_a_mistake_gets_one_line(s3_url, arguments, message):
    result = CliRunner().invoke(main, arguments)
    assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert message in result.stderr


@pytest.mark.slow
@pytest.mark.soak
def test_the_hugging_face_example_resumes_on_another_number_of_workers_and_exports(tiny_llama, s3_url, tmp_path):
    example = [sys.executable, ROOT / "examples/finetune_hf.py", s3_url, "--model", tiny_llama, "--gpus-per-worker=0"]
    run(*example, "--workers=2", "--steps=3")
    assert "starting at step 3 with world size 1" in run(*example, "--workers=1", "--steps=5").stdout
    loaded = load(s3_url)
    assert {state["step"].item() for state in loaded["optimizer"]["state"].values()} == {5}
    assert (loaded["sampler"]["position"], loaded["warmup"]["last_epoch"]) == (30, 5)

    from transformers import AutoModelForCausalLM

    assert CliRunner().invoke(main, ["export", s3_url, str(tmp_path / "out"), "--max-shard-size=10KB"]).exit_code == 0
    exported, trained = (AutoModelForCausalLM.from_pretrained(path) for path in (tmp_path / "out", tiny_llama))
    words = torch.arange(20)[None]
    assert not torch.equal(exported(words).logits, trained(words).logits)
    trained.load_state_dict(loaded["model"])
    assert torch.equal(exported(words).logits, trained(words).logits)
