"""Benchmark rows for a whole training step of a Transformers model, after `tilewright.hf.enable(logits=False)` and
beside the stock model, `torch.compile` on each layer and the loss, and Liger. Plain `enable` is timed as well.

The model is randomly initialised. A step is the forward pass, the loss, the backward pass and fused AdamW.
"""

import copy
import functools
import gc
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import tilewright as tw
from tilewright.cli.bench.attention import DOCUMENTS
from tilewright.cli.bench.contest import OURS, WITH_LOGITS, Contest, peak_bytes
from tilewright.cli.bench.peers import imported
from tilewright.cli.console import device

USABLE = 0.85  # A job can use this share of the GPU's memory. The rest is lost between the allocator's blocks.

Step = Callable[[], Tensor]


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
QWEN3_SMALL = Shape("qwen3", 28, 1024, 16, 8, 128, 151936, {"intermediate_size": 3072, "tie_word_embeddings": True})
QWEN3_30B = Shape(
    "qwen3_moe", 48, 2048, 32, 4, 128, 151936,
    {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
)  # fmt: skip
GPT_OSS_20B = Shape(
    "gpt_oss", 24, 2880, 64, 8, 64, 201088,
    {"num_local_experts": 32, "num_experts_per_tok": 4, "intermediate_size": 2880, "sliding_window": 128},
)  # fmt: skip
LLAMA_3_1B = Shape("llama", 16, 2048, 32, 8, 64, 128256, {"intermediate_size": 8192, "tie_word_embeddings": True})
QWEN3_4B = Shape("qwen3", 36, 2560, 32, 8, 128, 151936, {"intermediate_size": 9728, "tie_word_embeddings": True})
QWEN3_5_SMALL = Shape(
    "qwen3_5_text", 24, 1024, 8, 2, 256, 248320,
    {"intermediate_size": 3584, "tie_word_embeddings": True, "linear_num_key_heads": 16, "linear_num_value_heads": 16},
)  # fmt: skip
MODERN_BERT = Shape("modernbert", 22, 768, 12, 12, 64, 50368, {"intermediate_size": 1152})

Batch = dict[str, Tensor]


def full(tokens: Tensor, draw: random.Random) -> Batch:
    return {"input_ids": tokens, "labels": tokens}


def _ending_at(tokens: Tensor, ends: Tensor, labelled_from: float = 0.0) -> Batch:
    places, ends = torch.arange(tokens.shape[1], device=tokens.device), ends[:, None]
    labels = tokens.where((places < ends) & (places >= labelled_from * ends), -100)
    return {"input_ids": tokens, "attention_mask": (places < ends).long(), "labels": labels}


def short(tokens: Tensor, draw: random.Random) -> Batch:
    """A new length each time, from three fifths of the tokens' to all. Each row is an eighth shorter than the last."""
    length = draw.randint(tokens.shape[1] * 3 // 5, tokens.shape[1])
    return _ending_at(
        tokens[:, :length].clone(), length - torch.arange(len(tokens), device=tokens.device) * (length // 8)
    )


def padded(tokens: Tensor, draw: random.Random) -> Batch:
    """Lengths from a tenth of a row to all of it. The first half of each is a prompt, without labels."""
    length = tokens.shape[1]
    return _ending_at(tokens, torch.linspace(length / 10, length, len(tokens), device=tokens.device), 0.5)


def answers(tokens: Tensor, draw: random.Random) -> Batch:
    """The first four fifths of every row are one prompt, without labels."""
    is_prompt = torch.arange(tokens.shape[1], device=tokens.device) < tokens.shape[1] * 4 // 5
    return {"input_ids": tokens[:1].where(is_prompt, tokens), "labels": tokens.masked_fill(is_prompt, -100)}


class Job(NamedTuple):
    shape: Shape
    rows: int
    documents: tuple[int, ...]  # The lengths in a row.
    batch: Callable[[Tensor, random.Random], Batch] = full
    layers: int = 0  # With 0, there are as many as fit the GPU when stock.
    stock: str = "sdpa"
    rank: int = 0  # Of LoRA on all linear layers, if there is any.
    dtype: torch.dtype = torch.bfloat16  # Float32 weights run under autocast.
    micro_batches: int = 1
    clips: bool = False
    checkpointing: bool = False
    four_bit: bool = False  # Whether the layers' weights are frozen in NF4.


class Training:
    """One set of parameters and one optimizer, which each contender uses through its own copy of the modules."""

    def __init__(self, job: Job, layers: int) -> None:
        try:
            import transformers
        except ImportError:
            raise ValueError("it needs Transformers, which tilewright's hf extra installs") from None
        self.job, shape = job, job.shape
        sizes = dict(zip(shape._fields[2:-1], shape[2:-1], strict=True)) | shape.more
        config = transformers.AutoConfig.for_model(shape.family, num_hidden_layers=layers, use_cache=False, **sizes)
        auto = transformers.AutoModelForMaskedLM if "bert" in shape.family else transformers.AutoModelForCausalLM
        with device():
            self.model = auto.from_config(config, dtype=job.dtype, attn_implementation=job.stock).train()
            self.tokens = torch.randint(shape.vocab_size, (job.rows, sum(job.documents)))
            positions = torch.cat([torch.arange(n) for n in job.documents]).expand(job.rows, -1)
        self.positions = {"position_ids": positions} if len(job.documents) > 1 else {}
        self.autocast = partial(torch.autocast, device().type, torch.bfloat16, enabled=job.dtype == torch.float32)
        self.model.config._experts_implementation = "grouped_mm"
        if job.checkpointing:
            self.model.gradient_checkpointing_enable()
        if job.four_bit:
            _quantize(self.model)
        if job.rank:
            self.model = with_lora(self.model, job.rank)
        self.weights = [x for x in self.model.parameters() if x.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, 1e-6, fused=True)

    def twin(self) -> Any:
        return copy.deepcopy(self.model, {id(x): x for x in self.model.parameters()})

    def steps_of(self, model: Any) -> Step:
        """Each contender gets the same batches in the same order."""
        return partial(self._step, model, random.Random(0))

    def _step(self, model: Any, draw: random.Random) -> Tensor:
        for _ in range(self.job.micro_batches):
            with self.autocast():
                loss: Tensor = model(**self.job.batch(self.tokens, draw), **self.positions).loss
            loss.backward()
        if self.job.clips:
            torch.nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def stock(self) -> Step:
        return self.steps_of(self.model)

    def ours(self, logits: bool = False, fp8: bool = False) -> Step:
        return self.steps_of(
            tw.hf.enable(self.twin(), logits=logits, fp8=fp8, share_prefixes=self.job.batch is answers)
        )

    def compiled(self) -> Step:
        model, dynamic = self.twin(), self.job.batch is short
        for layer in model.model.layers:
            layer.compile(dynamic=dynamic)
        model.loss_function = torch.compile(model.loss_function, dynamic=dynamic)
        return self.steps_of(model)

    def liger(self) -> Step:
        """It rebinds names in the model's source module, which must hold for its own steps only."""
        if "bert" in self.job.shape.family:
            raise ValueError("Liger has no form of this model")
        model, names = self.twin(), vars(sys.modules[type(self.model).__module__])
        with mock.patch.dict(names):
            imported("liger_kernel.transformers", "_apply_liger_kernel_to_instance")(model=model)
            rebound, own = dict(names), self.steps_of(model)

        def step() -> Tensor:
            with mock.patch.dict(names, rebound):
                return own()

        return step

    @torch.no_grad()
    def first_layer(self) -> tuple[Tensor, ...]:
        """What it gives. With experts, what attention gives and what they give on a fixed routing."""
        model, found = tw.hf.enable(self.twin()), list[Tensor]()
        layer = model.model.layers[0]
        watched = layer.self_attn if hasattr(layer.mlp, "experts") else layer
        watched.register_forward_hook(lambda module, x, y: found.append(y if module is layer else y[0]))
        with self.autocast():
            model.model(self.tokens, **self.positions)
        if hasattr(layer.mlp, "experts"):
            x = torch.randn_like(found[0]).flatten(0, 1)
            scores = torch.rand(x.shape[0], layer.mlp.experts.num_experts, device=x.device)
            weights, ids = scores.topk(model.config.num_experts_per_tok)
            found.append(layer.mlp.experts(x, ids, weights))
        return tuple(found)


def _from_extra(package: str, name: str) -> Any:
    try:
        return imported(package, name)
    except ImportError:
        raise ValueError(f"it needs {package.partition('.')[0]}") from None


def with_lora(model: Any, rank: int) -> Any:
    targets: dict[str, Any] = {"target_modules": "all-linear"}
    if any(name.endswith("experts.gate_up_proj") for name, _ in model.named_parameters()):
        targets = {"target_modules": r".*self_attn\.._proj", "target_parameters": ["gate_up_proj", "down_proj"]}
    settings = _from_extra("peft", "LoraConfig")(r=rank, init_lora_weights=False, **targets)
    return imported("peft", "get_peft_model")(model, settings).get_base_model()


def _quantize(model: Any) -> None:
    """As loading it with QLoRA's settings would."""
    layer_type, weight_type = (_from_extra("bitsandbytes.nn", name) for name in ("Linear4bit", "Params4bit"))
    for name, x in list(model.model.layers.named_modules()):
        if isinstance(x, torch.nn.Linear):
            layer = layer_type(x.in_features, x.out_features, False, x.weight.dtype, quant_type="nf4", device="meta")
            layer.weight = weight_type(x.weight.data, quant_type="nf4", module=layer).to(x.weight.device)
            model.model.layers.set_submodule(name, layer)
    model.is_loaded_in_4bit = True


def peak(prepare: Callable[[], Step]) -> int:
    """With the weights and the optimizer's state."""
    step = prepare()
    step()
    return torch.cuda.memory_allocated() + peak_bytes(step)


def layers_that_fit(build: Callable[[int], Training], most: int) -> int:
    """From the stock model's peaks with one layer and with two."""
    peaks = []
    for layers in (1, 2):
        peaks.append(peak(build(layers).stock))
        gc.collect()
        torch.cuda.empty_cache()
    room = USABLE * (torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()) - peaks[0]
    return max(1, min(most, 1 + int(room // (peaks[1] - peaks[0]))))


def training_step(job: Job, fp8: bool = False) -> Contest:
    layers = job.layers or layers_that_fit(partial(Training, job), job.shape.layers)
    training, stock = Training(job, layers), job.stock
    contenders = {OURS: training.ours, stock: training.stock, "compiled": training.compiled, "Liger": training.liger}
    contenders[WITH_LOGITS] = partial(training.ours, logits=True)
    if fp8:
        contenders = {OURS: partial(training.ours, fp8=True), "bfloat16": training.ours, "compiled": training.compiled}
    steps: dict[str, Any] = {who: functools.cache(prepare) for who, prepare in contenders.items()}
    memory: dict[str, Any] = {who: partial(peak, prepare) for who, prepare in steps.items()}
    return Contest(
        0,
        steps.pop(OURS),
        steps,
        clock="wall",
        memory=memory,
        checked=lambda: training.first_layer,
        remark=lambda: f"{layers} layers",
        rounds=4,
        repeats=4 if job.batch is short else 0,  # Then all the contenders meet the same lengths.
    )


LLAMA_STEP = Job(LLAMA_3_8B, 2, (8192,))
LORA_STEP = Job(LLAMA_3_8B, 2, (4096,), layers=8, rank=16, clips=True, checkpointing=True)
JOBS = {
    "model/qwen3-30b-a3b": Job(QWEN3_30B, 4, (4096,)),
    "model/llama-3-8b-packed": Job(LLAMA_3_8B, 1, DOCUMENTS),
    "model/llama-3-8b": LLAMA_STEP,
    "model/qwen3-0.6b": Job(QWEN3_SMALL, 8, (2048,)),
    "model/gpt-oss-20b": Job(GPT_OSS_20B, 8, (2048,), stock="eager"),
    "job/short": Job(QWEN3_SMALL, 4, (640,), short, 28, clips=True),
    "job/padded": Job(LLAMA_3_1B, 16, (1024,), padded, 16, clips=True),
    "job/float32": Job(QWEN3_SMALL, 2, (2048,), layers=28, dtype=torch.float32, micro_batches=4, clips=True),
    "job/lora": Job(LLAMA_3_1B, 4, (2048,), layers=16, rank=16, clips=True),
    "job/short-lora": Job(QWEN3_4B, 2, (640,), short, 36, rank=16, clips=True, checkpointing=True),
    "job/lora-8b": LORA_STEP,
    "job/qlora": LORA_STEP._replace(documents=(2048,), four_bit=True),
    "job/lora-experts": LORA_STEP._replace(shape=QWEN3_30B, layers=4),
    "job/shared": Job(QWEN3_SMALL, 8, (2560,), answers, 28, clips=True),
    "job/hybrid": Job(QWEN3_5_SMALL, 2, (4096,), layers=24, clips=True),
    "job/encoder": Job(MODERN_BERT, 16, (1024,), layers=22, clips=True),
}
ROWS: dict[str, Callable[[], Contest]] = {name: partial(training_step, job) for name, job in JOBS.items()}
