from tests.support.process import run_python


def test_importing_loads_no_extra_and_touches_no_gpu():
    code = """
import sys, torch, tilewright
assert not {"transformers", "matplotlib", "typer"} & set(sys.modules)
assert tilewright.compat.flash_attn.flash_attn_func
assert not torch.cuda.is_initialized()
"""
    done = run_python("-c", code)
    assert done.returncode == 0, done.stderr


def test_the_reference_serves_without_triton():
    code = """
import sys
sys.modules["triton"] = None
import torch, tilewright as tw
x = torch.ones(1, 1, 4, 8, requires_grad=True)
tw.nn.MoE(8, 8, 2, 1)(tw.attention(x, x, x))[0].sum().backward()
assert tw.explain(tw.matmul, x, x.mT).declined["portable"] == "Triton is not installed"
"""
    done = run_python("-c", code)
    assert done.returncode == 0, done.stderr
