"""Every causal language model in Transformers matches `eager`, departs with a warning, or is refused with the cause."""

import functools

import pytest

from tests.hf.tiny import transformers  # skips without Transformers  # isort: skip
from tests.hf import sweep

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sweep")]
outcome = functools.cache(sweep.outcome)


@pytest.mark.parametrize("family", sweep.FAMILIES)
def test_a_model(family):
    found = outcome(family)
    if found.status == "not built":
        pytest.skip(found.note)
    assert found.status in ("matches", "departs") or found.note


@pytest.mark.timeout(900)
def test_the_manuals_list_is_the_sweeps():
    outcomes = {family: outcome(family) for family in sweep.FAMILIES}
    assert sum(x.status != "not built" for x in outcomes.values()) >= 150
    if f"Transformers {transformers.__version__} " in (page := sweep.PAGE.read_text()):
        assert page == sweep.page(outcomes)
