"""Every causal language model in Transformers matches `eager`, departs with a warning, or is refused with the cause."""

import functools

import pytest

from tests.hf.tiny import transformers  # skips without Transformers  # isort: skip
import tilewright as tw
from tests.hf import sweep
from tests.support import relative_error
from tilewright.hf.parts import block
from tilewright.hf.switch import part_of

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


@pytest.mark.parametrize("family", sweep.FAMILIES)
def test_a_block_in_fp8_agrees_with_its_parts(family):
    """A last bit before the quantizer can change how it rounds, so the results agree only to FP8's error."""
    if not outcome(family).blocks:
        pytest.skip("it has no block")
    (model, options, _), inputs = sweep.enabled(family), sweep.batches()["plain"]
    fused = sweep.step(tw.hf.enable(model, **options, fp8=True), inputs)
    for each in (x for x in model.modules() if isinstance(part_of(x), block.Block)):
        each.get_submodule(part_of(each).largest.attention).register_forward_hook(lambda *_: None)
    apart = sweep.step(model, inputs)
    assert relative_error(fused[0], apart[0]) < 0.01 and relative_error(fused[1], apart[1]) < 0.2
