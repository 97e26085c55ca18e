"""The Python examples in the README and the docs run as they are printed."""

import inspect
import re
import shlex

import pytest

import ckpt_service
from ckpt_service import list_checkpoints
from ckpt_service.cli.main import main
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "deploy/README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [(page.name, code) for page in PAGES for code in re.findall(r"(?s)```python\n(.*?)```", page.read_text())]


@pytest.mark.slow
@pytest.mark.parametrize(("page", "code"), EXAMPLES, ids=[page for page, _ in EXAMPLES])
def test_an_example_runs(cluster, tmp_path, monkeypatch, page, code):
    monkeypatch.chdir(tmp_path)
    exec(compile(code, page, "exec"), {"__name__": "__main__"})
    for url in re.findall(r'"(runs/\w+)"', code):
        assert list_checkpoints(url)[-1].step == 300


def test_links_lead_somewhere():
    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([^)#]*)#?([^)]*)", page.read_text())]
    assert links
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), (page, path)
        titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], (page, anchor)


def test_the_python_reference_has_every_name_with_its_arguments():
    listed = dict(re.findall(r"(?m)^\| `(\w+)(?:\((.*?)\))?`", (ROOT / "docs/api.md").read_text()))
    assert listed.keys() == set(ckpt_service.__all__)
    for name, arguments in listed.items():
        assert not arguments or re.findall(r"\w+", arguments) == list(
            inspect.signature(getattr(ckpt_service, name)).parameters
        )


def test_the_command_reference_has_every_command_with_its_options():
    text = (ROOT / "docs/commands.md").read_text()
    for_sources = text.partition('"Source" stands for')[2].partition("which")[0]
    rows = dict(re.findall(r"(?m)^\| `([a-z]+) .*\|(.*)\|$", text))
    assert rows.keys() == main.commands.keys()
    for name, options in rows.items():
        real = {parameter.opts[0] for parameter in main.commands[name].params if parameter.opts[0].startswith("--")}
        assert set(re.findall(r"--[\w-]+", options.replace(", source", for_sources))) == real - {"--json"}


def test_the_commands_in_the_examples_are_accepted():
    lines = [line for page in PAGES for line in re.findall(r"(?m)^ *ckpt-service (.*)", page.read_text())]
    assert lines
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        main.commands[name].make_context(name, arguments)
