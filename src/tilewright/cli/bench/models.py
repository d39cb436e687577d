"""Benchmark rows for a whole training step of a Transformers model, after `tilewright.hf.enable(logits=False)`.

The peers are the stock model, `torch.compile` on each layer and the loss, Liger, and with adapters Unsloth. Plain
`enable` is timed as well.
"""

import functools
import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tilewright.cli.bench.attention import DOCUMENTS
from tilewright.cli.bench.contest import OURS, WITH_LOGITS, Contest
from tilewright.cli.bench.training import Job, Shape, Training, answers, built, padded, peak, short
from tilewright.cli.bench.unsloth import Unsloth

USABLE = 0.85  # A job can use this share of the GPU's memory. The rest is lost between the allocator's blocks.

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


def layers_that_fit(job: Job) -> int:
    """Estimates how many layers the GPU can hold, from the stock model's peak memory with one and with two."""
    peaks = []
    for layers in (1, 2):
        peaks.append(peak(Training(job, built(job, layers)).stock))
        gc.collect()
        torch.cuda.empty_cache()
    room = USABLE * (torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()) - peaks[0]
    return max(1, min(job.shape.layers, 1 + int(room // (peaks[1] - peaks[0]))))


def training_step(job: Job, fp8: bool = False) -> Contest:
    layers = job.layers or layers_that_fit(job)
    training = Training(job, built(job, layers))
    stock = job.stock
    contenders = {OURS: training.ours, stock: training.stock, "compiled": training.compiled, "Liger": training.liger}
    contenders[WITH_LOGITS] = partial(training.ours, logits=True)
    if "linear_num_key_heads" in job.shape.more:
        contenders["FLA with Liger"] = partial(training.liger, with_fla=True)
    if fp8:
        contenders = {OURS: partial(training.ours, fp8=True), "bfloat16": training.ours, "compiled": training.compiled}
    steps: dict[str, Any] = {who: functools.cache(prepare) for who, prepare in contenders.items()}
    memory: dict[str, Any] = {who: partial(peak, prepare) for who, prepare in steps.items()}
    unsloth = Unsloth(job, layers)
    if job.rank:
        steps["Unsloth"], memory["Unsloth"] = unsloth.prepare, unsloth.peak
    return Contest(
        0,
        steps.pop(OURS),
        steps,
        clock="wall",
        memory=memory,
        checked=lambda: training.first_layer,
        remark=lambda: f"{layers} layers",
        close=unsloth.close,
        rounds=4,
        repeats=4 if job.batch is short else 0,  # Then all the contenders meet the same lengths.
        warm_up=12 if job.batch is short else 0,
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
