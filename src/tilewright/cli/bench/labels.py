"""The rows' and the peers' names in words that a newcomer knows."""

import re

PEERS = {
    "FA2": "FlashAttention-2",
    "FA3": "FlashAttention-3",
    "FA4": "FlashAttention-4",
    "deterministic FA2": "repeatable FlashAttention-2",
    "Flex": "compiled FlexAttention",
    "efficient": "PyTorch's memory-efficient kernel",
    "SDPA": "PyTorch's attention",
    "varlen_attn": "PyTorch's packed attention",
    "grouped_mm": "PyTorch's grouped matmul",
    "compiled": "torch.compile",
    "sdpa": "stock Transformers",
    "dense": "our dense attention",
    "uniform": "our own, on a uniform layout",
    "copy": "a copy of as many bytes",
}
_PASSES = {"forward": "forward", "backward": "backward", "dx": "input's gradient", "dw": "weight's gradient"}
_PASSES |= {"dw-float32": "weight's gradient in float32"}
_WORDS = {
    "groups-512-causal": "32:8 heads, 512 tokens, causal",
    "groups-8192-causal": "32:8 heads, 8,192 tokens, causal",
    "head-64": "head size 64",
    "head-256": "head size 256",
    "head-192-128": "head size 192, values of 128",
    "packed": "packed documents",
    "documents": "documents as key ranges",
    "window": "sliding window",
    "bias": "learned bias",
    "key-padding": "padded batch",
    "float32-float16-tiles": "float32 with float16 tiles",
    "vit-b": "ViT-B",
    "dit-xl": "DiT-XL",
    "cross": "cross-attention to 77 keys",
    "rms-norm": "RMS norm",
    "rope": "Rotary embedding",
    "rope-normed": "Rotary embedding after a norm",
    "gated": "SwiGLU gate",
    "cross-entropy": "Cross entropy",
    "dsd": "Sparse times dense",
    "dds": "Dense times sparse",
    "sdd": "Sampled product",
    "qwen3-30b-a3b": "Qwen3-30B-A3B",
    "qwen3-0.6b": "Qwen3-0.6B",
    "qwen3-0.6b-lora": "Qwen3-0.6B with LoRA, packed documents",
    "llama-3-8b": "Llama-3-8B",
    "llama-3-8b-packed": "Llama-3-8B, packed documents",
}
_PATTERNS = {
    "attention/host-time": "Attention, both passes: the host's time",
    "attention/new-length": "Attention on a length not seen before: the host's time",
    "attention/generation": "Attention, one query on 8,192 keys",
    "attention/cold-start": "Attention, both passes: the first call",
    "attention/peak-memory": "Attention, both passes: memory",
    "attention/wall/(.*)": "Attention, both passes by the wall clock: {0}",
    "attention/deterministic/(.*)": "Attention, repeatable backward: {0}",
    "attention/portable/(.*)/(.*)": "Attention on portable, {0}: {1}",
    "attention/(.*)/(?:plain-)?(.*)": "Attention, {0}: {1}",
    "matmul/host-time": "A small matmul: the host's time",
    "linear/host-time": "Linear layer, both passes: the host's time",
    "matmul/split/(.*)": "Matmul with a long sum: {0}",
    "matmul/batched/(.*)x(.*)": "Matmul, {0} matrices of side {1}",
    "matmul/accumulate/(.*)": "Matmul added into float32: {0}",
    "matmul/(.*)/(.*)": "Linear layer, {0}: {1}",
    "linear/swiglu/(.*)": "Linear layer with SwiGLU: {0}",
    "grouped/(.*)/(.*)-experts-(.*)": "Grouped matmul, {0}: {1} experts, {2}",
    "moe/forward/(.*)-experts-top(.*)-(.*)": "Mixture of experts, forward: top {1} of {0}, {2}",
    "moe/(.*)-experts-top(.*)-(.*)": "Mixture of experts, both passes: top {1} of {0}, {2}",
    "loss/(.*)": "Output layer and loss, both passes: {0}",
    "mlp/(.*)": "Gated MLP, both passes: {0}",
    "stream/(.*)/(.*)": "{0}, {1}",
    "sparse/dsd/bigbird": "Sparse times dense: BigBird",
    "sparse/softmax/(.*)": "Block-sparse softmax, {0}",
    "sparse/attention/(.*)/block-(.*)": "Block-sparse attention, {0}: blocks of {1}",
    "sparse/building": "Making a layout",
    "sparse/(.*)/block-(.*)": "{0}: blocks of {1}",
    "model/(.*)": "Training step: {0}",
}


def label(row: str) -> str:
    pattern, found = next((pattern, found) for pattern in _PATTERNS if (found := re.fullmatch(pattern, row)))
    return _PATTERNS[pattern].format(*(_in_words(part, row.startswith("attention")) for part in found.groups()))


def _in_words(part: str, is_length: bool) -> str:
    if is_length and (found := re.fullmatch(r"(\d+)(-causal)?", part)):
        return f"{int(found[1]):,} tokens{', causal' if found[2] else ''}"
    return (_PASSES | _WORDS).get(part) or re.sub(r"(?<=\d)x(?=\d)", " x ", part)
