"""Cases for `tw.LoRA`. Each puts adapters beside another case's weights, which plain PyTorch merges them into."""

import dataclasses
from typing import Any

import torch

import tilewright as tw
from tilewright.verify import gemm, layer
from tilewright.verify.accuracy import Case, Inputs, Maker

SCALE = 0.75


def adapted(case: Case, **ranks: int) -> Case:
    """`ranks` names all of the function's weights in their order, with 0 for one that has no adapter."""

    def inputs(make: Maker) -> Inputs:
        found = case.inputs(make)
        for name, rank in ranks.items():
            *experts, rows, columns = found[name].shape
            if rank:
                found[f"{name}_a"] = make(*experts, rank, columns).float() / 2 ** (columns.bit_length() // 2)
                found[f"{name}_b"] = make(*experts, rows, rank).float() / 2 ** (rank.bit_length() // 2)
        return found

    def adapters(given: Inputs) -> list[tw.LoRA | None]:
        return [tw.LoRA(given.pop(f"{x}_a"), given.pop(f"{x}_b"), SCALE) if ranks[x] else None for x in ranks]

    def ours(**given: Any) -> Any:
        lora = adapters(given)
        return case.ours(**given, lora=lora[0] if len(lora) == 1 else lora)

    def plain(**given: Any) -> Any:
        for name, adapter in zip(ranks, adapters(given), strict=True):
            given[name] = given[name] if adapter is None else given[name] + SCALE * adapter.b @ adapter.a
        return case.plain(**given)

    return dataclasses.replace(case, ours=ours, plain=plain, inputs=inputs)


CASES = [
    adapted(gemm.linear("lora", (2, 35, 72), 160, "swiglu", essential=True), weight=16),
    adapted(gemm.linear("lora-float32", (50, 40), 33, dtype=torch.float32), weight=3),
    adapted(gemm.linear("lora-large", (4100, 1024), 2880, large=True, essential=True), weight=64),
    adapted(layer.mlp("lora", (70, 72), 80, dtype=torch.float16), gate=8, up=17, down=0),
    adapted(gemm.grouped("lora", (0, 70, 1), 5, 40, 24), weight=4),
    adapted(gemm.moe("lora", 40, 3, 2, 40, 24, essential=True), up=8, down=2),
]
