"""An enabled model under Accelerate's FSDP2 wrapping and DeepSpeed's ZeRO-3. Both leave state in their processes."""

import copy
import functools
import itertools
import os
import sys
import types
import warnings
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import tilewright as tw
from tests.distributed.ranks import WORLD
from tests.hf.tiny import LENGTH, VOCABULARY, build, tokens, transformers
from tests.support import relative_error
from tests.support.calls import Recorder
from tilewright.hf.trainers import distillation, scoring

pytestmark = [pytest.mark.xdist_group("ranks"), pytest.mark.oldest, pytest.mark.slow]
IS_ZERO_3 = "transformers.integrations.deepspeed.is_deepspeed_zero3_enabled"  # A trainer would make this true.
ZERO_3 = {
    "train_micro_batch_size_per_gpu": 1,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**5},
    "zero_allow_untested_optimizer": True,
}


def in_the_models_loss(wrap, backward, whole_gradient, family):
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


def distilled(function, teacher, student, rows):
    """TRL's trainer, too, works this out inside the student's call. One rank has no token that counts."""
    x, counts = student.model(rows).last_hidden_state, rows[:, :1] != tokens(WORLD)[0, 0]
    weights = student.lm_head.weight, teacher[1]
    return function(x, teacher[0].expand(len(x), -1, -1), *weights, counts.expand_as(rows), 0.3, len(x))[0]


def in_trls_losses(wrap, backward, whole_gradient, family):
    """Both reach past the output layer's call for its weight."""
    from trl.trainer.utils import add_fused_lm_head

    rows, teacher = tokens(WORLD), (torch.randn(1, LENGTH, 8), torch.randn(VOCABULARY, 8))
    own = rows[dist.get_rank(), None]
    for tied, distills in itertools.product((False, True), repeat=2):
        stock, model = (build(family, tie_word_embeddings=tied) for _ in range(2))
        add_fused_lm_head(model)
        scoring.attach(tw.hf.enable(model))
        if distills:
            expected = distilled(distillation.divergence, teacher, stock, rows)
            ours = functools.partial(distillation._divergence, [model], None)
            model.forward = functools.partial(distilled, ours, teacher, model)
        else:
            expected = stock(rows, labels=rows).loss
        expected.backward()
        wrapped, is_split = wrap(model), hasattr(model.lm_head.weight, "ds_id")
        with mock.patch(IS_ZERO_3, return_value=is_split), tw.backend("reference"), Recorder() as recorder:
            loss = wrapped(own) if distills else wrapped(own, labels=own, fused_lm_head=True).loss
        backward(wrapped, loss)
        reached = {operation.__name__.partition(".")[0] for operation, _ in recorder.calls}
        assert ("distillation" if distills else "token_statistics") in reached, (tied, reached)
        for name, weight in model.named_parameters():
            assert relative_error(whole_gradient(weight), stock.get_parameter(name).grad) < 1e-4, (tied, distills, name)


def with_accelerates_units(group, compare):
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


def prepare_deepspeed():
    os.environ |= {"DS_ACCELERATOR": "cpu", "LOCAL_RANK": str(rank := dist.get_rank()), "RANK": str(rank)}
    os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(WORLD))
    import deepspeed

    # This optional extension would take minutes to compile. As an attribute, the module's name is PyTorch itself.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    return deepspeed


def with_zero_3(group, compare):
    deepspeed = prepare_deepspeed()

    def wrap(model):
        return deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=ZERO_3)[0]

    compare(wrap, lambda engine, loss: engine.backward(loss), deepspeed.utils.safe_get_full_grad, "gemma3_text")


@pytest.mark.parametrize("compare", [in_the_models_loss, in_trls_losses])
@pytest.mark.parametrize(("package", "trains"), [("accelerate", with_accelerates_units), ("deepspeed", with_zero_3)])
def test_trains_as_one_process_and_builds_no_logits(ranks, package, trains, compare):
    for name in [package] + ["trl"] * (compare is in_trls_losses):
        if not find_spec(name):
            pytest.skip(f"{name} is not installed")
    try:
        ranks.run(WORLD, trains, compare)
    finally:
        ranks.stop()


def in_trls_trainer(group, folder, kind):
    """The models are loaded from folders, and DeepSpeed gathers a module of experts as a whole."""
    prepare_deepspeed()
    from tests.hf import test_trainers as trl

    def fresh():
        torch.manual_seed(0)
        load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, folder, use_cache=False)
        more = trl.adapters() | ({"teacher_model": load()} if kind == "Distillation" else {})
        options = {"deepspeed": copy.deepcopy(ZERO_3), "optim": "sgd", "per_device_train_batch_size": 1}
        return trl.trainer_of(kind, folder / "run", load(), more, **options)

    expected = trl.logs(fresh())[0]
    with tw.backend("reference"):
        found, ran = trl.logs(ours := tw.hf.enable(fresh()))
    assert found == [pytest.approx(entry, rel=2e-3, abs=2e-5) for entry in expected]
    assert ran & {"token_statistics_backward", "distillation"} and trl.reasons(ours, "loss") == {""}
    assert "" not in trl.reasons(ours, "whole layer") and not trl.reasons(ours, "MLP")


def test_trls_trainers_log_stocks_metrics_under_zero_3(ranks, tmp_path):
    if not (find_spec("trl") and find_spec("deepspeed")):
        pytest.skip("it needs TRL and DeepSpeed")
    build("mixtral").save_pretrained(tmp_path)
    try:
        for kind in ("SFT", "Distillation"):
            ranks.run(WORLD, in_trls_trainer, tmp_path, kind)
    finally:
        ranks.stop()
