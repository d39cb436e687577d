import json
import re
import runpy
from unittest import mock

import pytest
import torch

import tilewright as tw
from tests.support.process import ROOT
from tilewright.core.dispatch import Entry

EVERY_PAGE = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
RECIPES = dict(part.split("\n", 1) for part in (ROOT / "docs/recipes.md").read_text().split("\n## ")[1:])
PAGES = [  # indented code is a fragment
    page for page in EVERY_PAGE if "\n```python" in page.read_text() and page.name != "recipes.md"
]


def run_snippets(text):
    names = {}
    with mock.patch.object(Entry, "__call__", autospec=True, side_effect=Entry.__call__) as spy:
        exec("\n".join(re.findall(r"\n```python\n(.*?)```", text, re.DOTALL)), names)
    tensors = [value for value in names.values() if isinstance(value, torch.Tensor)]
    assert spy.called and tensors and not any(tensor.isnan().any() for tensor in tensors)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_snippets_run_and_give_finite_results(page):
    run_snippets(page.read_text())


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_reaches_the_kernels(name):
    pytest.importorskip(name.strip("`").lower())
    run_snippets(RECIPES[name])


@pytest.mark.parametrize("page", EVERY_PAGE, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], link


def test_the_reference_has_every_public_name():
    listed = set(re.findall(r"::: tilewright\.(\S+)", (ROOT / "docs/api.md").read_text()))
    packages = {"nn", "hf", "sparse", "distributed"}
    public = {f"{package}.{name}" for package in packages for name in getattr(tw, package).__all__}
    assert public | set(tw.__all__) - packages - {"compat"} <= listed


def test_the_tables_are_the_stored_results_and_leave_out_no_row():
    generate, page = runpy.run_path(str(ROOT / "docs/generate.py")), (ROOT / "docs/benchmarks.md").read_text()
    results, patterns = generate["load"](), [block[3] for block in generate["BLOCK"].finditer(page)]
    assert all(generate["filled"](text := x.read_text(), results) == text for x in generate["PAGES"])
    assert [x.name for x in results if sum(bool(re.match(pattern, x.name)) for pattern in patterns) != 1] == []
    assert all(x.commit and x.machine["device"] for x in results)


def test_publishing_replaces_only_the_rows_that_were_measured(tmp_path):
    (stored := tmp_path / "stored").write_text(json.dumps([{"name": x, "commit": "old"} for x in "ab"]))
    (new := tmp_path / "new").write_text(json.dumps({"machine": {}, "cases": [{"name": x} for x in "bc"]}))
    runpy.run_path(str(ROOT / "docs/generate.py"))["merge"](new, "new", stored)
    assert {x["name"]: x["commit"] for x in json.loads(stored.read_text())} == {"a": "old", "b": "new", "c": "new"}
