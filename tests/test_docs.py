"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

from fx2onnx.core.errors import WarningKind
from fx2onnx.core.warning import expecting

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
# These quote fragments of the source.
FOR_CONTRIBUTORS = ("architecture.md", "contributing.md", "internals.md", "passes.md")


def code_of(name):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", PAGES[name].read_text("utf-8"), re.M | re.S))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.consumers] if name == "deployment.md" else [])
        for name in PAGES
        if name not in FOR_CONTRIBUTORS and code_of(name)
    ],
)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "example.py").write_text(code_of(name))
    with expecting(WarningKind.TRAINING):
        assert "torch" in runpy.run_path(str(script))


@pytest.mark.parametrize("name", PAGES)
def test_the_links_lead_somewhere(name):
    page = PAGES[name]
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings
            ]


def test_the_readme_lists_every_page():
    table = PAGES["README.md"].read_text("utf-8").partition("## Documentation")[2]
    assert {*re.findall(r"\(docs/([\w-]+\.md)\)", table)} >= PAGES.keys() - {"README.md"}
