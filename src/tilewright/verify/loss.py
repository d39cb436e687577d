"""Cases for the output layer and its loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.verify.accuracy import Case, Inputs, Maker


def plain_logits(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, scale: Any = 1.0, softcap: float | None = None
) -> Tensor:
    logits = F.linear(x, weight, bias)
    scale = scale[..., None] if isinstance(scale, Tensor) else scale
    logits = scale * logits.to(torch.promote_types(logits.dtype, torch.float32))
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def reduced(losses: Tensor, reduction: str, counts: Tensor) -> Tensor:
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / (counts.sum() or 1)}[reduction]


def plain_loss(
    logits: Tensor,
    target: Tensor,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    class_weight: Tensor | None = None,
) -> dict[str, Tensor]:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    live = target != -100
    rows = logits.reshape(target.numel(), logits.shape[-1])
    weight = None if class_weight is None else class_weight.to(logits)
    losses = F.cross_entropy(rows, target.flatten().long(), weight, reduction="none", label_smoothing=label_smoothing)
    counts = live if weight is None else weight[target[live]]
    drift = z_loss * logits.logsumexp(-1).square() * live
    return {"loss": reduced(losses.view(target.shape), reduction, counts) + reduced(drift, reduction, live)}


def plain_distillation(
    mask: Tensor, temperature: float = 1.0, beta: float = 0.0, reduction: str = "mean", **given: Tensor
) -> dict[str, Tensor]:
    logits = (plain_logits(given[f"{x}x"], given[f"{x}weight"], scale=1 / temperature) for x in ("", "teacher_"))
    student, teacher = (x.log_softmax(-1) for x in logits)
    mixture = {0: student, 1: teacher}.get(beta, (beta * teacher.exp() + (1 - beta) * student.exp()).log())  # type: ignore[call-overload]
    forward, reverse = ((x.exp() * (x - mixture)).sum(-1) for x in (teacher, student))
    losses = forward + reverse if beta in (0, 1) else beta * forward + (1 - beta) * reverse
    return {"loss": reduced(losses * mask, reduction, mask)}


def plain_linear_loss(x: Tensor, weight: Tensor, target: Tensor, **options: Any) -> dict[str, Tensor]:
    head = {name: options.pop(name) for name in ("bias", "scale", "softcap") if name in options}
    return plain_loss(plain_logits(x, weight, **head), target, **options)


def plain_log_probs(target: Tensor, **head: Any) -> dict[str, Tensor]:
    logits = plain_logits(**head)
    log_probs = logits.log_softmax(-1)
    live = target != -100
    picked = log_probs.gather(-1, target.clamp(min=0).long()[..., None])[..., 0]
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    return {"log_prob": live * picked, "entropy": live * entropy, "lse": live * logits.logsumexp(-1)}


def targets(make: Maker, size: int, *shape: int) -> Tensor:
    """About a fifth are ignored."""
    return torch.where(make.integers(0, 5, *shape) == 0, -100, make.integers(0, size, *shape))


def given(name: str, *shape: int, shifted: bool = False, **rest: Any) -> Case:
    def inputs(make: Maker) -> Inputs:
        logits = (3 * make(*shape))[:, :-1] if shifted else 3 * make(*shape)
        return {"logits": logits, "target": targets(make, shape[-1], *logits.shape[:-1])}

    return Case(f"cross_entropy/{name}", lambda **x: {"loss": tw.cross_entropy(**x)}, plain_loss, inputs, **rest)


def head(shape: tuple[int, ...], size: int, bias: float = 0.0, master: bool = False) -> Any:
    """`bias` is its size. It alternates in sign every 256 columns, so that a large one sets a row's tiles apart."""

    def inputs(make: Maker) -> Inputs:
        weight = 2 * make(size, shape[-1]) / max(shape[-1], 1) ** 0.5
        target = targets(make, size, *shape[:-1])
        signs = 1 - 2 * (torch.arange(size, device=weight.device) // 256 % 2)
        return (
            {"x": make(*shape), "weight": weight.float() if master else weight}
            | {"target": target.int() if master else target}
            | ({"bias": make(size) + bias * signs.to(make.dtype)} if bias else {})
        )

    return inputs


def linear(name: str, inputs: Any, **rest: Any) -> Case:
    def ours(**given: Any) -> dict[str, Tensor]:
        return {"loss": tw.linear_cross_entropy(**given)}

    return Case(f"linear_cross_entropy/{name}", ours, plain_linear_loss, inputs, **rest)


def log_probs(name: str, inputs: Any, **rest: Any) -> Case:
    def ours(**given: Any) -> dict[str, Tensor]:
        return {name: x for name, x in tw.linear_log_probs(**given)._asdict().items() if name != "top1"}

    return Case(f"linear_log_probs/{name}", ours, plain_log_probs, inputs, **rest)


def adding(inputs: Any, name: str, *shape: int) -> Any:
    """A positive tensor."""
    return lambda make: inputs(make) | {name: 2 * make(*shape).sigmoid()}


def distillation(name: str, shape: tuple[int, ...], size: int, master: bool = False, **rest: Any) -> Case:
    def inputs(make: Maker) -> Inputs:
        student = head(shape, size, master=master)(make)
        teacher = head((*shape[:-1], 24), size)(make)
        return {
            "mask": student.pop("target") >= 0,
            "teacher_x": teacher["x"],
            "teacher_weight": teacher["weight"],
        } | student

    def ours(**given: Any) -> dict[str, Tensor]:
        return {"loss": tw.linear_distillation(**given)}

    return Case(f"linear_distillation/{name}", ours, plain_distillation, inputs, **rest)


SMALL = ((40, 72), 333)
TERMS = {"label_smoothing": 0.1, "z_loss": 0.01}

CASES = [
    given("mean", 2, 20, 1000, essential=True),
    given("shifted", 3, 4, 9001, shifted=True, options={"reduction": "none"} | TERMS, dtype=torch.float16),
    given("float32", 30, 50, options={"reduction": "sum"} | TERMS, dtype=torch.float32),
    given("float64", 2, 2, 3, 50, dtype=torch.float64),
    given("one-token", 50),
    given("no-tokens", 0, 50),
    given("large", 1000, 50257, large=True),
    linear("mean", head((2, 35, 72), 600), essential=True),
    linear("capped", head(*SMALL, bias=1.0), options={"scale": 1.7, "softcap": 6.0, "z_loss": 0.01}),
    linear("smoothed", head(*SMALL), options={"reduction": "sum"} | TERMS),
    linear("smoothed-and-capped", head(*SMALL), options={"softcap": 6.0} | TERMS),
    linear("each-token", head(*SMALL, bias=1.0), options={"reduction": "none", "scale": 0.5} | TERMS),
    linear("class-weights", adding(head(*SMALL, bias=1.0), "class_weight", 333)),
    linear("smoothed-class-weights", adding(head(*SMALL), "class_weight", 333), options={"softcap": 6.0} | TERMS),
    linear("tiles-far-apart", head((40, 72), 700, bias=300.0)),
    linear("float16", head(*SMALL, master=True), dtype=torch.float16, options={"reduction": "sum", "scale": 0.5}),
    linear("float32", head(*SMALL, bias=1.0), dtype=torch.float32, options={"softcap": 6.0}),
    linear("float64", head(*SMALL), dtype=torch.float64, options={"z_loss": 0.01}),
    linear("unaligned", head((9, 37), 21, bias=1.0)),
    linear("one-class", head((5, 16), 1)),
    linear("no-tokens", head((0, 16), 40, bias=1.0)),
    linear("no-width", head((9, 0), 40, bias=1.0)),
    linear("large", head((4300, 256), 50257), large=True),
    linear("many-chunks", head((65536, 64), 1024, master=True), large=True),
    log_probs("plain", head((2, 35, 72), 600), essential=True),
    log_probs("capped", head(*SMALL, bias=1.0, master=True), options={"scale": 1.7, "softcap": 6.0}),
    log_probs("own-temperatures", adding(head((2, 35, 72), 333), "scale", 2, 1), options={"softcap": 6.0}),
    log_probs("tiles-far-apart", head((40, 72), 700, bias=300.0), dtype=torch.float32),
    log_probs("float64", head(*SMALL), dtype=torch.float64),
    log_probs("large", head((4300, 256), 8200), large=True),
    distillation("forward", (2, 6, 72), 2100, essential=True),
    distillation("reverse", (12, 72), 333, master=True, options={"beta": 1.0, "temperature": 2.0}, dtype=torch.float16),
    distillation("between", (2, 6, 40), 333, options={"beta": 0.3, "reduction": "none", "temperature": 0.7}),
    distillation("float64", (9, 16), 50, options={"beta": 0.5, "reduction": "sum"}, dtype=torch.float64),
    distillation("no-tokens", (0, 16), 50),
    distillation("large", (2100, 256), 50257, options={"beta": 0.5}, large=True),
]
