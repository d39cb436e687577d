"""Every shipped configuration compiles for each chip, fits its shared memory, and spills no more than is known."""

import json
import re
from importlib.metadata import version

import pytest

from tests.support.process import run_python

SHARED_MEMORY = pytest.importorskip("tests.support.absent_gpu").SHARED_MEMORY
SPILL_BUDGET = 512  # bytes in a whole kernel, with both copies of a consumer and the rarely taken masked branch
# The kernel for dK and dV is over that budget in these, as docs/performance.md says. It must get no worse.
OVER_BUDGET = {(90, "attention-options"): 1280, (90, "attention-float32"): 832}
UNDER_3_7 = {"forward_kernel": 12}  # at head size 128, where the other releases of Triton spill nothing
# But for that, only these spill at all on hopper.
MAY_SPILL = {
    "gemm_kernel": "moe|loss|loss-options|log-probs",
    "forward_kernel": "attention-(64|192|256|options|packed|ranges|self-bias)",
    "queries_kernel": "attention-(192|256|short-groups|generation)",
    "keys_kernel": "sparse-64|attention-(?!64).*",
}


def allowed(arch, backend, work, kernel):
    if backend == "hopper" and not re.fullmatch(MAY_SPILL.get(kernel["name"], ""), work):
        return UNDER_3_7.get(kernel["name"], 0) if version("triton").startswith("3.7.") else 0
    return OVER_BUDGET.get((arch, work), SPILL_BUDGET)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.compiles
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("arch", "name"), [(90, "hopper"), *((arch, "portable") for arch in SHARED_MEMORY)])
def test_kernels_compile(arch, name):
    done = run_python("-m", "tests.support.compilations", arch, name, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr[-3000:]
    reports = json.loads(done.stdout)
    assert all(reports.values())
    faults = [
        (work, kernel)
        for work, kernels in reports.items()
        for kernel in kernels
        if kernel["shared"] > SHARED_MEMORY[arch]
        or kernel["spilled"] > allowed(arch, name, work, kernel)
        or kernel["serialized"]
    ]
    assert not faults, "\n".join(map(str, faults))
