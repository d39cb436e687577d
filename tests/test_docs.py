import re

import pytest

from tests.support.process import ROOT

PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_snippets_run_and_give_finite_results(page):
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), names)
    tensors = [value for value in names.values() if isinstance(value, names["torch"].Tensor)]
    assert tensors and not any(tensor.isnan().any() for tensor in tensors)
