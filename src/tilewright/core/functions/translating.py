"""From a call's `score_mod` and `mask_mod` to their programs, and to the tensors and numbers that those read."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.core.functions import tracing
from tilewright.core.functions.evaluation import Evaluation
from tilewright.core.functions.program import INPUTS, Program
from tilewright.core.functions.scalar import Captured
from tilewright.core.functions.tape import Tape

MOST_REMEMBERED = 1024
TRACERS = {"score_mod": tracing.traced_score, "mask_mod": tracing.traced_mask}


class Translation(NamedTuple):
    """A call's functions as source text. It holds no tensor, so remembering it keeps none alive."""

    texts: dict[str, str]
    numbers: tuple[float, ...]
    tensors: list[tuple[int, torch.Size]]  # for each: which of the tapes' tensors it is, and in what shape
    misses_last_pair: str | None  # the function that reads out of range for the last query's last key, if one does


_remembered: dict[Any, Translation] = {}


def translated(
    functions: dict[str, Any], device: torch.device, sizes: tuple[int, ...]
) -> tuple[Translation, list[Tensor]]:
    """`sizes` are those of the batch, the heads, the queries and the keys."""
    seen, tapes = list[Tensor](), {}
    for name, function in functions.items():
        tapes[name] = tape = Tape(name, device, sizes, seen)
        tape.record(function)
    key = torch.is_grad_enabled(), *[tuple(tape.key) for tape in tapes.values()]
    if (found := _remembered.get(key)) is None:
        if len(_remembered) >= MOST_REMEMBERED:
            _remembered.clear()
        found = _remembered[key] = _translation(functions, tapes, seen, Captured(device, sizes))
    tensors = [seen[slot] if seen[slot].shape == shape else seen[slot].reshape(shape) for slot, shape in found.tensors]
    return found, [x if x.device == device else x.to(device) for x in tensors]


def _translation(
    functions: dict[str, Any], tapes: dict[str, Tape], seen: list[Tensor], captured: Captured
) -> Translation:
    programs = {}
    for name, tape in tapes.items():
        try:
            programs[name] = TRACERS[name](tape.played, captured)
        except (ValueError, IndexError):  # Traced itself, the function raises the same from the line at fault.
            TRACERS[name](functions[name], Captured(captured.device, captured.sizes))
            raise
    slots = [next(i for i, x in enumerate(seen) if x is source) for source in captured.sources]
    tensors = list(zip(slots, (x.shape for x in captured.tensors), strict=True))
    texts = {name: program.text() for name, program in programs.items()}
    return Translation(texts, tuple(captured.numbers), tensors, _misses_last_pair(programs, captured))


def _misses_last_pair(programs: dict[str, Program], captured: Captured) -> str | None:
    for name, program in programs.items() if all(captured.sizes) else ():
        guarded = name == "score_mod" and "mask_mod" in programs
        if program.fault is not None and not guarded and not {"read", "score"} & program.operations_in(program.fault):
            last = {x: torch.tensor([n - 1], device="cpu") for x, n in zip(INPUTS[1:], captured.sizes, strict=True)}
            if Evaluation(program, last, (), captured.numbers)(program.fault):
                return name
    return None
