"""On a pretended H100, where a kernel is "compiled" by being noted, and the workers finish only what is waited for."""

import contextlib
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tilewright as tw
from tests.support import DEVICE, slow

pytest.importorskip("triton")

import transformers

from tests.support import absent_gpu
from tilewright.hf.parts import linear
from tilewright.runtime import binary, workers

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="it pretends that the CPU is a GPU")

SIZES = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"head_dim": 128, "vocab_size": 2048, "num_hidden_layers": 2, "use_cache": False}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}


@contextlib.contextmanager
def slow_workers():
    """Yields the names of the kernels that the program had to compile itself."""
    ordered, cached, waited_for, build = set(), set(), [], binary.Binary.build

    def noting(self):
        if self not in cached:
            waited_for.append(self.request.kernel.__name__)
        cached.add(self)
        return build(self)

    with (
        absent_gpu.planning_only(90),
        mock.patch.object(linear, "_is_here", lambda backend, device: backend == "hopper"),
        mock.patch.multiple(binary.Binary, build=noting, is_cached=lambda self: self in cached),
        mock.patch.multiple(
            workers,
            count=lambda: 16,
            order=ordered.update,
            is_pending=lambda x: x in ordered and x not in cached,
            wait_for=lambda *_: cached.update(ordered),
        ),
    ):
        yield waited_for


def step(model, rows, length, padded):
    tokens, mask = torch.zeros(rows, length, dtype=torch.long), torch.ones(rows, length, dtype=torch.long)
    mask[0, -1] = not padded
    model(
        input_ids=tokens, labels=tokens.where(mask > 0, -100), attention_mask=mask if padded else None
    ).loss.backward()


@pytest.mark.parametrize(
    ("family", "settings", "more"),
    [
        ("qwen3", {"logits": False}, {}),
        ("llama", {}, {"head_dim": 64}),
        ("gemma2", {"logits": False}, {"sliding_window": 100}),
        ("qwen3_moe", {"logits": False}, EXPERTS),
        *slow(("qwen3_5_text", {"logits": False}, HYBRID), ("qwen3_next", {}, HYBRID | EXPERTS)),
    ],
)
def test_no_step_compiles_a_kernel_itself(family, settings, more):
    config, lengths = transformers.AutoConfig.for_model(family, **SIZES | more), random.Random(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    with slow_workers() as waited_for:
        tw.hf.enable(model, **settings)
        for i, length in enumerate([300, 64, 65, 4096, *(lengths.randint(64, 1500) for _ in range(8))]):
            step(model, 2, length, padded=i % 2)
    assert waited_for == []


MAMBA = {"layer_types": HYBRID["layer_types"], "mamba_n_heads": 16, "mamba_d_head": 64, "num_local_experts": 0}
LATENT = {"num_key_value_heads": 4, "head_dim": 64, "q_lora_rank": 256, "kv_lora_rank": 256}
KDA = {"layer_types": HYBRID["layer_types"], "mlp_layer_types": ["dense"] * 2, "linear_num_heads": 2}
WITHOUT_BLOCKS = {"cohere": {}, "granitemoehybrid": MAMBA, "deepseek_v3": LATENT, "kimi_linear": LATENT | KDA}


@pytest.mark.slow
@pytest.mark.parametrize("family", WITHOUT_BLOCKS)
def test_nor_does_a_later_step_of_a_model_that_runs_as_its_parts(family):
    config = transformers.AutoConfig.for_model(family, **SIZES | WITHOUT_BLOCKS[family], pad_token_id=0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    with slow_workers() as waited_for:
        step(tw.hf.enable(model, logits=False), 2, 300, padded=True)
        assert set(waited_for) <= {"rows_kernel"}  # A norm or a rotation may have a form that is not foreseen.
        waited_for.clear()
        for i, length in enumerate([310, 64, 65, 1100, 777]):
            step(model, 2, length, padded=i % 2)
    assert waited_for == []


@pytest.mark.parametrize("padded", [False, *slow(True)])
def test_nor_does_generate(padded):
    config = transformers.AutoConfig.for_model("qwen3", **SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with slow_workers() as waited_for:
        tw.hf.enable(model)
        for length in (300, 1022, 70):
            mask = torch.ones(2, length, dtype=torch.long)
            mask[0, 0] = not padded
            model.generate(mask, attention_mask=mask, min_new_tokens=4, max_new_tokens=4, use_cache=True)
    assert waited_for == []


@pytest.mark.parametrize("job", ["lora", *slow("lora outside blocks", "lora on experts", "accumulation", "encoder")])
def test_nor_does_any_step_of_these_jobs(job):
    others = {"encoder": "modernbert", "lora outside blocks": "ministral3", "lora on experts": "qwen3_moe"}
    family = others.get(job, "qwen3")
    dtype = torch.float32 if job == "accumulation" else torch.bfloat16
    config = transformers.AutoConfig.for_model(family, **SIZES | (EXPERTS if "experts" in job else {}), pad_token_id=0)
    auto = transformers.AutoModelForMaskedLM if job == "encoder" else transformers.AutoModelForCausalLM
    model = auto.from_config(config, dtype=dtype).train()
    if "lora" in job:
        peft = pytest.importorskip("peft")
        model.gradient_checkpointing_enable()
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    with slow_workers() as waited_for, torch.autocast("cpu", torch.bfloat16, enabled=job == "accumulation"):
        tw.hf.enable(model, logits=False)
        for i, length in enumerate([300, 64, 65, 2100, 777, 1030]):
            step(model, 2, length, padded=i % 2)
    assert waited_for == []


@pytest.mark.parametrize(("kind", "has_adapters"), slow(("SFT", True), ("DPO", True), ("DPO", False)))
def test_nor_does_a_trainers_with_its_reference_and_its_loss(kind, has_adapters, tmp_path):
    from tests.hf.test_trainers import adapters, trainer_of

    config = transformers.AutoConfig.for_model("qwen3", **SIZES)
    policy, reference = (transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16) for _ in range(2))
    trainer = trainer_of(kind, tmp_path, policy, adapters() if has_adapters else {"ref_model": reference}, bf16=True)
    with slow_workers() as waited_for:
        tw.hf.enable(trainer).train()
    assert waited_for == []


@pytest.mark.parametrize("logits", [True, False])
@pytest.mark.parametrize("padded_first", [True, False])
def test_only_the_first_step_waits_whether_or_not_batches_are_padded(logits, padded_first):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("qwen3", **SIZES))
    with slow_workers() as waited_for, mock.patch.object(workers, "wait_for", wraps=workers.wait_for) as wait:
        tw.hf.enable(model.bfloat16().train(), logits=logits)
        for length, padded in ((300, padded_first), (500, not padded_first), (90, padded_first)):
            step(model, 2, length, padded)
    assert wait.call_count == 1 and waited_for == []


@pytest.mark.parametrize("family", ["qwen3", "phi3"])
def test_a_block_is_foreseen_while_fsdp_holds_its_weights(family):
    config = transformers.AutoConfig.for_model(family, **SIZES, pad_token_id=0, eos_token_id=1)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (1,)))
        with slow_workers() as waited_for:
            step(tw.hf.enable(model, logits=False), 2, 300, padded=False)
            assert [row.reason for row in tw.hf.explain(model) if row.part == "whole layer"] == [""]
    finally:
        dist.destroy_process_group()
    assert waited_for == []


def test_a_rehearsal_runs_no_hook_and_leaves_the_model_and_the_generator_alone():
    config = transformers.AutoConfig.for_model("qwen3", **SIZES, attention_dropout=0.1)
    model, calls, states = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train(), [], []
    model.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    for count in (16, 0):
        with slow_workers(), mock.patch.object(workers, "count", lambda count=count: count):
            tw.hf.enable(model)
            torch.manual_seed(0)
            model(input_ids=torch.zeros(2, 70, dtype=torch.long))
            states.append(torch.get_rng_state())
    assert calls == [1, 1] and torch.equal(*states) and all(x.grad is None for x in model.parameters())


class Own(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = tw.nn.RMSNorm(256), tw.nn.Linear(256, 768), tw.nn.Linear(256, 256)

    def forward(self, x):
        q, k, v = self.up(self.norm(x)).unflatten(2, (3, 2, 128)).permute(2, 0, 3, 1, 4)
        return self.down(tw.attention(q, k, v, causal=True).transpose(1, 2).flatten(2)).float().square().mean()


def test_precompile_orders_both_passes_of_a_model_of_ones_own_under_autocast():
    model = Own()
    with slow_workers() as waited_for, torch.autocast("cpu", torch.bfloat16):
        tw.precompile(model, torch.empty(2, 300, 256))
        assert all(x.grad is None and type(x) is torch.nn.Parameter for x in model.parameters())
        for length in (300, 280, 777):
            model(torch.empty(2, length, 256)).backward()
    assert waited_for == []


def test_precompile_orders_a_blocks_own_kernels():
    model = torch.nn.Sequential(*(tw.nn.TransformerBlock(256, 2, 512, dtype=torch.bfloat16) for _ in range(2)))
    with slow_workers() as waited_for:
        tw.precompile(model, torch.empty(2, 300, 256, dtype=torch.bfloat16))
        for length in (300, 280, 777):
            model(torch.empty(2, length, 256, dtype=torch.bfloat16)).square().sum().backward()
    assert waited_for == []


def test_precompile_needs_a_tensor_and_runs_nothing_without_a_gpu():
    with pytest.raises(ValueError, match="at least one tensor"):
        tw.precompile(Own())
    tw.precompile(lambda x: pytest.fail("it ran"), torch.ones(1))


def test_other_lengths_are_rehearsed_again_only_if_the_cache_lacks_one_of_their_kernels(tmp_path, monkeypatch):
    def standbys_in_a_new_run():
        config = transformers.AutoConfig.for_model("qwen3", **SIZES)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        with slow_workers(), mock.patch.object(workers, "wait_for") as wait:
            step(tw.hf.enable(model.train(), logits=False), 2, 100, padded=False)
        return [binary._in_cache(x.key, "built") for x in wait.call_args_list[0].args[1]]

    monkeypatch.setattr(binary.triton_compat, "cache_folder", lambda: tmp_path)
    for mark in (marks := standbys_in_a_new_run()):
        mark.touch()
    assert marks and standbys_in_a_new_run() == []
    marks[-1].unlink()
    assert standbys_in_a_new_run() == marks
