"""Every shipped configuration compiles for each chip, fits its shared memory, and spills no more than is known."""

import json
import os
import re

import pytest

from tests.support.process import run_python

SHARED_MEMORY = pytest.importorskip("tests.support.absent_gpu").SHARED_MEMORY
OLDER_PTXAS = pytest.importorskip("tilewright.runtime.triton_compat").OLDER_PTXAS
SPILL_BUDGET = 512  # bytes in a whole kernel, with both copies of a consumer and the rarely taken masked branch
OVER_BUDGET = {  # as docs/performance.md says. They must get no worse
    ("keys_kernel", "attention-options"): 1280,
    ("keys_kernel", "attention-functions"): 896,
    ("forward_kernel", "attention-float32"): 576,
    ("keys_kernel", "attention-float32"): 832,
    ("indexed_backward_kernel", "indexed-blocks"): 640,
}
# Only these spill at all on hopper.
MAY_SPILL = {
    "gemm_kernel": "steps|.*moe|loss|loss-options|log-probs.*|fp8|.*block",
    "through_activation_kernel": "fp8.*",
    "forward_kernel": "attention-(options|ranges|bias|self-bias|paged|192|256)",
    "queries_kernel": "attention-(192|256)",
    "pair_kernel": "attention-256",
    "bias_kernel": "attention-bias",
    "keys_kernel": "sparse-64|attention-.*|.*block",
    "broadcast_gradient_kernel": "attention-(functions|options)",
    "gathering_kernel": "indexed-latent",
    "scattering_kernel": "indexed-latent",
    "prepare_kernel": "recurren.*",
    "gradients_kernel": "recurren.*",
}
TRADES_SPILLS = (
    "attention-(80|128|short-groups|ordered|packed)|block|fp8-block"  # for a faster order: see `forward_config`
)
# These need not overlap their products. One is bound by memory, and in the other each product needs the last.
UNPIPELINED = ("thin_kernel", "prepare_kernel")
EVERYTHING, EACH_TILING = "", r"tile-shapes|attention-\d"
LEFT_TO_PORTABLE = "fp8|tile-shapes-float|sparse-16|attention-(512|float)"
CHIPS = {  # the work that is compiled for each
    (90, "hopper"): EVERYTHING,
    (80, "ampere"): EVERYTHING,
    (86, "ampere"): EACH_TILING,  # it gets the code of 8.9
    (89, "ampere"): EVERYTHING,
    (120, "ampere"): EACH_TILING,  # likewise
    (80, "portable"): f"{EACH_TILING}|{LEFT_TO_PORTABLE}|attention-(functions|options)|recurrence$",
    (89, "portable"): f"{LEFT_TO_PORTABLE}|recurrence(-widest)?$",
    (90, "portable"): EVERYTHING,
    (100, "portable"): EVERYTHING,
    (120, "portable"): LEFT_TO_PORTABLE,
}


def allowed(backend, work, kernel):
    if OLDER_PTXAS and (backend, kernel["name"]) == ("hopper", "forward_kernel") and re.fullmatch(TRADES_SPILLS, work):
        return 48
    if backend == "hopper" and not re.fullmatch(MAY_SPILL.get(kernel["name"], ""), work):
        return 0
    return OVER_BUDGET.get((kernel["name"], work), SPILL_BUDGET)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.compiles
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("arch", "name"), CHIPS)
def test_kernels_compile(arch, name):
    """TILEWRIGHT_TEST_WORK is a pattern that narrows the chip's work."""
    pattern = f"(?={os.environ.get('TILEWRIGHT_TEST_WORK', EVERYTHING)})({CHIPS[arch, name]})"
    arguments = "-m", "tests.support.compilations", arch, name, pattern
    done = run_python(*arguments, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr[-3000:]
    reports = json.loads(done.stdout)
    assert reports and all(reports.values())
    faults = [
        (work, kernel)
        for work, kernels in reports.items()
        for kernel in kernels
        if kernel["shared"] > SHARED_MEMORY[arch]
        or kernel["spilled"] > allowed(name, work, kernel)
        or (kernel["serialized"] and kernel["name"] not in UNPIPELINED)
        or (kernel["for_hopper"] and arch < 90)
    ]
    assert not faults, "\n".join(map(str, faults))


IN_ORDER = """
import sys, torch, tilewright as tw
from tests.support.absent_gpu import absent_gpu
q = torch.empty(1, 1, 64, 16, dtype=torch.bfloat16)
for name in sys.argv[1:]:
    with absent_gpu(80) as kernels, tw.backend(name):
        tw.attention(q, q, q)
print(kernels[-1].hash)
"""


@pytest.mark.oldest
@pytest.mark.slow
def test_a_kernel_is_found_in_the_cache_whatever_ran_before_it():
    orders = ["portable"], ["ampere", "portable"]
    alone, second = (run_python("-c", IN_ORDER, *x, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="") for x in orders)
    assert alone.stdout and alone.stdout == second.stdout, alone.stderr + second.stderr


UNBUILT = """
import torch
from tests.support.absent_gpu import planning_only
from tilewright.ops.gemm import candidates
from tilewright.runtime import target
a, loop = torch.empty(128, 128, dtype=torch.bfloat16), candidates.main_loop("hopper")
with planning_only(90) as launches:
    candidates.bind(loop, candidates.legal(loop, target.target_of(a.device), a.dtype)[0], a, a)()
assert launches[0].descriptors
"""


def test_a_plan_that_nobody_has_built_compiles_before_it_encodes_a_descriptor():
    """The tuner makes such plans."""
    done = run_python("-c", UNBUILT, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr[-3000:]
