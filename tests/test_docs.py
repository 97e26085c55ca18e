"""The Python examples in the README and the docs run as they are printed."""

import re

import pytest

from ckpt_service import list_checkpoints
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [(page.name, code) for page in PAGES for code in re.findall(r"(?s)```python\n(.*?)```", page.read_text())]


@pytest.mark.parametrize(("page", "code"), EXAMPLES, ids=[page for page, _ in EXAMPLES])
def test_an_example_runs(cluster, tmp_path, monkeypatch, page, code):
    monkeypatch.chdir(tmp_path)
    exec(compile(code, page, "exec"), {"__name__": "__main__"})
    for url in re.findall(r'"(runs/\w+)"', code):
        assert list_checkpoints(url)[-1].step == 300


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#]+)", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []
