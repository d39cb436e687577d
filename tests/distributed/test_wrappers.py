"""An enabled model under Accelerate's FSDP2 wrapping and DeepSpeed's ZeRO-3. Both leave state in their processes."""

import os
import sys
import types
import warnings
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import tilewright as tw
from tests.distributed.ranks import WORLD
from tests.hf.tiny import build, tokens
from tests.support import relative_error
from tests.support.calls import Recorder

pytestmark = [pytest.mark.xdist_group("ranks"), pytest.mark.oldest, pytest.mark.slow]


def compare(wrap, backward, whole_gradient, family):
    """Each rank has one row, and the stock model has them all."""
    warnings.filterwarnings("error", ".*has no effect")
    rows = tokens(WORLD)
    for before, tied in ((True, False), (False, False), (True, True), (False, True)):
        stock, model = (build(family, tie_word_embeddings=tied) for _ in range(2))
        wrapped = wrap(tw.hf.enable(model, logits=False)) if before else tw.hf.enable(wrap(model), logits=False)
        (expected := stock(rows, labels=rows)).loss.backward()
        own = rows[dist.get_rank(), None]
        with tw.backend("reference"), Recorder() as recorder:
            returned = wrapped(own, labels=own)
        backward(wrapped, returned.loss)
        reached = {operation.__name__.partition(".")[0] for operation, _ in recorder.calls}
        assert returned.logits is None and {"rms_norm", "rope", "summed_loss"} <= reached, (before, tied, reached)
        for name, weight in model.named_parameters():
            assert relative_error(whole_gradient(weight), stock.get_parameter(name).grad) < 1e-4, (before, tied, name)
        wrapped.eval()
        with torch.no_grad():
            assert relative_error(wrapped(own).logits[0], expected.logits[dist.get_rank()]) < 1e-4


def with_accelerates_units(group):
    from accelerate import FullyShardedDataParallelPlugin, PartialState
    from accelerate.utils.fsdp_utils import fsdp2_prepare_model

    PartialState(cpu=True)
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    # `Accelerator` takes FSDP only on GPUs, and this is all that the function reads of it.
    accelerator = types.SimpleNamespace(
        state=types.SimpleNamespace(fsdp_plugin=plugin),
        torch_device_mesh=init_device_mesh("cpu", (WORLD,), mesh_dim_names=("shard",)),
        parallelism_config=types.SimpleNamespace(fsdp_dim_names=["shard"]),
        mixed_precision="no",
        device=torch.device("cpu"),
        is_main_process=dist.get_rank() == 0,
    )
    wrap = lambda model: fsdp2_prepare_model(accelerator, model)  # noqa: E731
    compare(wrap, lambda _, loss: loss.backward(), lambda weight: weight.grad.full_tensor(), "qwen3")


def with_zero_3(group):
    os.environ |= {"DS_ACCELERATOR": "cpu", "LOCAL_RANK": str(rank := dist.get_rank()), "RANK": str(rank)}
    os.environ["WORLD_SIZE"] = str(WORLD)
    import deepspeed

    # This optional extension would take minutes to compile. As an attribute, the module's name is PyTorch itself.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**5},
        "zero_allow_untested_optimizer": True,
    }

    def wrap(model):
        return deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=settings)[0]

    compare(wrap, lambda engine, loss: engine.backward(loss), deepspeed.utils.safe_get_full_grad, "gemma3_text")


@pytest.mark.parametrize(("package", "trains"), [("accelerate", with_accelerates_units), ("deepspeed", with_zero_3)])
def test_trains_as_one_process_and_builds_no_logits(ranks, package, trains):
    if not find_spec(package):
        pytest.skip(f"{package} is not installed")
    try:
        ranks.run(WORLD, trains)
    finally:
        ranks.stop()
