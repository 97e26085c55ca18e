"""The examples in the README and the docs run as they are printed, and the references are those of the code."""

import ast
import os
import re
import shlex
import signal

import pytest

from ckpt_service import list_checkpoints, load
from ckpt_service.cli.main import main
from docs import reference
from tests.support.frameworks.dcp import close_services
from tests.support.offline import command
from tests.support.processes import ROOT, TORCHRUN, run, started
from tests.support.waiting import until

PAGES = [ROOT / "README.md", ROOT / "deploy/README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [(page.name, code) for page in PAGES for code in re.findall(r"(?s)```python\n(.*?)```", page.read_text())]
FOR_TORCHRUN = {page: code for page, code in EXAMPLES if "WORLD_SIZE" in code}
OTHERS = [(page, code) for page, code in EXAMPLES if code not in FOR_TORCHRUN.values()]
MARKS = {"ray-data.md": pytest.mark.soak}  # each starts workers and Ray Data, as test_ray_data.py does


@pytest.fixture
def torchrun(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def command_for(page, ranks):
        (tmp_path / "train.py").write_text(FOR_TORCHRUN[page])
        return [*TORCHRUN, "--nproc-per-node", ranks, "train.py"]

    return command_for


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "code"), [pytest.param(*one, id=one[0], marks=MARKS.get(one[0], ())) for one in OTHERS]
)
def test_an_example_runs(cluster, tmp_path, monkeypatch, page, code):
    monkeypatch.chdir(tmp_path)
    try:
        exec(compile(code, page, "exec"), {"__name__": "__main__"})
    finally:
        close_services()
    for url in re.findall(r'"(runs/\w+)"', code):
        assert list_checkpoints(url)[-1].step == 300


@pytest.mark.slow
def test_the_loop_of_the_readme_runs(torchrun):
    assert "trained to step 300" in run(*torchrun("README.md", 2)).stdout
    assert [(info.step, info.world_size) for info in list_checkpoints("runs/first")] == [(200, 2), (300, 2)]


@pytest.mark.slow
@pytest.mark.soak
def test_the_tutorial_is_killed_and_resumed_on_more_ranks_and_exported(torchrun, s3_url):
    with started(*torchrun("tutorial.md", 2), s3_url, env={"PAUSE": "0.1"}) as job:
        process = next(int(found[1]) for line in job.stdout if (found := re.search(r"process (\d+)", line)))
        until(lambda: list_checkpoints(s3_url), 60)
        os.kill(process, signal.SIGKILL)
        job.communicate()
    saved = list_checkpoints(s3_url)[-1].step
    assert job.returncode and saved < 300

    assert run(*torchrun("tutorial.md", 3), s3_url).stdout.count(f"starts after step {saved}") == 3
    assert (list_checkpoints(s3_url)[-1].step, list_checkpoints(s3_url)[-1].world_size) == (300, 3)
    last_steps = re.findall(r"(?m)^ckpt-service ((?:report|export|diff) .*)", (ROOT / "docs/tutorial.md").read_text())
    report, *_ = (command(*line.replace("s3://my-bucket/tutorial", s3_url).split()) for line in last_steps)
    assert "1 failure" in report
    assert load("exported")["model"]["2.weight"].equal(load(s3_url)["model"]["2.weight"])


@pytest.mark.parametrize("page", reference.PAGES)
def test_a_reference_is_what_the_code_says(page):
    assert (ROOT / "docs" / page).read_text() == reference.PAGES[page](), "run `make reference`"


def test_every_option_has_a_help_text():
    options = [one for each in main.commands.values() for one in each.params if one.param_type_name == "option"]
    assert options and [one.name for one in options if not one.help] == []


def test_each_common_error_is_one_that_the_code_has():
    sources = [file for folder in ("ckpt_service", "actors") for file in (ROOT / folder).rglob("*.py")]
    nodes = [node for file in sources for node in ast.walk(ast.parse(file.read_text()))]
    texts = "\0".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    headings = re.findall(r"(?m)^### `(.*)`$", (ROOT / "docs/errors.md").read_text())
    assert headings and [heading for heading in headings if heading not in texts] == []


def test_the_commands_in_the_examples_are_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [
        line
        for page in PAGES
        for line in re.findall(r"(?m)^ *ckpt-service (.*)", "".join(re.findall(r"(?s)```sh.*?```", page.read_text())))
    ]
    assert lines
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        main.commands[name].make_context(name, arguments)
