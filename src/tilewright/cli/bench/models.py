"""Benchmark rows for a whole training step of a Transformers model, with and without `tilewright.hf.enable`.

The model is randomly initialised in bfloat16, and cut to as many layers as fit the GPU under the peer. A step is the
forward pass, the loss, the backward pass and fused AdamW on 16,384 tokens.
"""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tilewright as tw
from tilewright.cli.bench.attention import DOCUMENTS
from tilewright.cli.bench.contest import OURS, Contest, peak_bytes
from tilewright.cli.console import device

USABLE = 0.85  # of the GPU's memory; the rest is lost between the allocator's blocks


class Shape(NamedTuple):
    family: str
    layers: int
    hidden_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    more: dict[str, int]


LLAMA_3_8B = Shape("llama", 32, 4096, 32, 8, 128, 128256, {"intermediate_size": 14336})
QWEN3_30B = Shape(
    "qwen3_moe", 48, 2048, 32, 4, 128, 151936,
    {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
)  # fmt: skip
GPT_OSS_20B = Shape(
    "gpt_oss", 24, 2880, 64, 8, 64, 201088,
    {"num_local_experts": 32, "num_experts_per_tok": 4, "intermediate_size": 2880, "sliding_window": 128},
)  # fmt: skip


class Training:
    """One model and optimizer, which both contenders use in turn."""

    def __init__(self, shape: Shape, layers: int, rows: int, documents: tuple[int, ...]) -> None:
        try:
            import transformers
        except ImportError:
            raise ValueError("it needs Transformers, which tilewright's hf extra installs") from None
        tw.hf.register()
        sizes = dict(zip(shape._fields[2:-1], shape[2:-1], strict=True)) | shape.more
        config = transformers.AutoConfig.for_model(shape.family, num_hidden_layers=layers, use_cache=False, **sizes)
        with device():
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
            tokens = torch.randint(shape.vocab_size, (rows, sum(documents)))
            self.inputs = {"input_ids": tokens, "labels": tokens}
            if len(documents) > 1:
                self.inputs["position_ids"] = torch.cat([torch.arange(n) for n in documents]).expand(rows, -1)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-6, fused=True)

    def use(self, attention: str) -> None:
        self.model.config._attn_implementation = attention
        self.model.config._experts_implementation = OURS if attention == OURS else "grouped_mm"

    def step(self, attention: str) -> Tensor:
        self.use(attention)
        loss: Tensor = self.model(**self.inputs).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    @torch.no_grad()
    def first_layer(self) -> tuple[Tensor, ...]:
        """What its attention gives, and its experts on a fixed routing. Further on, rounding would change routings."""
        self.use(OURS)
        layer, found = self.model.model.layers[0], list[Tensor]()
        with layer.self_attn.register_forward_hook(lambda module, inputs, output: found.append(output[0])):
            self.model(**self.inputs | {"labels": None}, logits_to_keep=1)
        if hasattr(layer.mlp, "experts"):
            x, config = torch.randn_like(found[0]).flatten(0, 1), self.model.config
            scores = torch.rand(x.shape[0], layer.mlp.experts.num_experts, device=x.device)
            weights, ids = scores.topk(config.num_experts_per_tok)
            found.append(layer.mlp.experts(x, ids, weights))
        return tuple(found)

    def peak(self, attention: str) -> int:
        """With the weights and the optimizer's state."""
        self.step(attention)
        return torch.cuda.memory_allocated() + peak_bytes(partial(self.step, attention))


def layers_that_fit(build: Callable[[int], Training], peer: str, most: int) -> int:
    """From the peaks with one layer and with two."""
    peaks = []
    for layers in (1, 2):
        peaks.append(build(layers).peak(peer))
        gc.collect()
        torch.cuda.empty_cache()
    room = USABLE * (torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()) - peaks[0]
    return max(1, min(most, 1 + int(room // (peaks[1] - peaks[0]))))


def training_step(shape: Shape, rows: int, documents: tuple[int, ...], peer: str = "sdpa") -> Contest:
    build = partial(Training, shape, rows=rows, documents=documents)
    layers = layers_that_fit(build, peer, shape.layers)
    training = build(layers)
    steps: dict[str, Any] = {who: partial(partial, training.step, who) for who in (OURS, peer)}
    memory: dict[str, Any] = {who: partial(training.peak, who) for who in steps}
    return Contest(
        0,
        steps.pop(OURS),
        steps,
        memory=memory,
        checked=lambda: training.first_layer,
        remark=lambda: f"{layers} layers",
    )


ROWS: dict[str, Callable[[], Contest]] = {
    "model/qwen3-30b-a3b": partial(training_step, QWEN3_30B, 4, (4096,)),
    "model/llama-3-8b-packed": partial(training_step, LLAMA_3_8B, 1, DOCUMENTS),
    "model/llama-3-8b": partial(training_step, LLAMA_3_8B, 2, (8192,)),
    "model/gpt-oss-20b": partial(training_step, GPT_OSS_20B, 8, (2048,), "eager"),
}
