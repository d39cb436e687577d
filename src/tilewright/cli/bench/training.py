"""A training job, and its step under each contender: both passes, the loss and fused AdamW."""

import copy
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import tilewright as tw
from tilewright.cli.bench.contest import peak_bytes
from tilewright.cli.bench.peers import imported
from tilewright.cli.console import device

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


Batch = dict[str, Tensor]


def full(tokens: Tensor, draw: random.Random) -> Batch:
    return {"input_ids": tokens, "labels": tokens}


def _ending_at(tokens: Tensor, ends: Tensor, labelled_from: float = 0.0) -> Batch:
    places = torch.arange(tokens.shape[1], device=tokens.device)
    ends = ends[:, None]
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


def checkpointed(model: Any) -> Any:
    """Releases of Transformers name that method in two ways."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    return model


def built(job: Job, layers: int) -> Any:
    """The job's model, randomly initialised."""
    try:
        import transformers
    except ImportError:
        raise ValueError("it needs Transformers, which tilewright's hf extra installs") from None
    shape = job.shape
    sizes = dict(zip(shape._fields[2:-1], shape[2:-1], strict=True)) | shape.more
    config = transformers.AutoConfig.for_model(shape.family, num_hidden_layers=layers, use_cache=False, **sizes)
    auto = transformers.AutoModelForMaskedLM if "bert" in shape.family else transformers.AutoModelForCausalLM
    with device():
        model = auto.from_config(config, dtype=job.dtype, attn_implementation=job.stock).train()
    model.config._experts_implementation = "grouped_mm"
    model = checkpointed(model) if job.checkpointing else model
    if job.four_bit:
        _quantize(model)
    return with_lora(model, job.rank) if job.rank else model


class Training:
    """One set of parameters and one optimizer, which each contender uses through its own copy of the modules."""

    def __init__(self, job: Job, model: Any, autocasts: bool = False) -> None:
        self.job = job
        self.model = model
        autocasts = autocasts or job.dtype == torch.float32
        with device():
            self.tokens = torch.randint(job.shape.vocab_size, (job.rows, sum(job.documents)))
            positions = torch.cat([torch.arange(n) for n in job.documents]).expand(job.rows, -1)
        self.positions = {"position_ids": positions} if len(job.documents) > 1 else {}
        self.autocast = partial(torch.autocast, device().type, torch.bfloat16, enabled=autocasts)
        self.weights = [x for x in model.parameters() if x.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, 1e-6, fused=True)

    def twin(self) -> Any:
        return copy.deepcopy(self.model, {id(x): x for x in self.model.parameters()})

    def steps_of(self, model: Any) -> Step:
        """Returns a function that takes one training step of this model.

        Each contender gets the same batches in the same order.
        """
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
        # A peer in another process must finish each step before it answers, so in its rows all contenders do.
        return loss.detach().cpu() if self.job.rank else loss.detach()

    def stock(self) -> Step:
        return self.steps_of(self.model)

    def ours(self, logits: bool = False, fp8: bool = False) -> Step:
        return self.steps_of(
            tw.hf.enable(self.twin(), logits=logits, fp8=fp8, share_prefixes=self.job.batch is answers)
        )

    def compiled(self) -> Step:
        model = self.twin()
        dynamic = self.job.batch is short
        for layer in model.model.layers:
            layer.compile(dynamic=dynamic)
        model.loss_function = torch.compile(model.loss_function, dynamic=dynamic)
        return self.steps_of(model)

    def liger(self, with_fla: bool = False) -> Step:
        """Returns a step on Liger's kernels.

        Liger rebinds names in the model's source module, which must hold for its own steps only.
        """
        if "bert" in self.job.shape.family:
            raise ValueError("Liger has no form of this model")
        model = self.twin()
        names = vars(sys.modules[type(self.model).__module__])
        with mock.patch.dict(names):
            imported("liger_kernel.transformers", "_apply_liger_kernel_to_instance")(model=model)
            if with_fla:
                _give_flas_layers(model, names)
            rebound = dict(names)
            own = self.steps_of(model)

        def step() -> Tensor:
            with mock.patch.dict(names, rebound):
                return own()

        return step

    @torch.no_grad()
    def first_layer(self) -> tuple[Tensor, ...]:
        """What it gives. With experts, what attention gives and what they give on a fixed routing."""
        model = tw.hf.enable(self.twin())
        found = list[Tensor]()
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


def _give_flas_layers(model: Any, names: dict[str, Any]) -> None:
    """Transformers finds FLA's recurrence by itself, but neither its convolution nor its gated norm."""
    convolve = imported("fla.modules.causal_conv1d", "causal_conv1d")

    def causal_conv1d_fn(x: Tensor, weight: Tensor, bias: Any = None, activation: Any = None, **_: Any) -> Any:
        return convolve(x.mT, weight, bias, activation=activation)[0].mT

    names["causal_conv1d_fn"] = causal_conv1d_fn
    for mixer in (layer.linear_attn for layer in model.model.layers if hasattr(layer, "linear_attn")):
        norm = imported("fla.modules", "FusedRMSNormGated")(mixer.head_v_dim, eps=mixer.layer_norm_epsilon)
        norm.weight, mixer.norm = mixer.norm.weight, norm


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
    """Stores the model's linear layers in NF4, as loading it with QLoRA's settings would."""
    layer_type, weight_type = (_from_extra("bitsandbytes.nn", name) for name in ("Linear4bit", "Params4bit"))
    for name, x in list(model.model.layers.named_modules()):
        if isinstance(x, torch.nn.Linear):
            layer = layer_type(x.in_features, x.out_features, False, x.weight.dtype, quant_type="nf4", device="meta")
            layer.weight = weight_type(x.weight.data, quant_type="nf4", module=layer).to(x.weight.device)
            model.model.layers.set_submodule(name, layer)
    model.is_loaded_in_4bit = True


def peak(prepare: Callable[[], Step]) -> int:
    """Measures a step's peak memory in bytes, with the weights and the optimizer's state."""
    step = prepare()
    step()
    return torch.cuda.memory_allocated() + peak_bytes(step)
