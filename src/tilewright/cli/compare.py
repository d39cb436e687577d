"""`tilewright compare`: a few training steps of a model, stock and enabled."""

import contextlib
import copy
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer
from rich.table import Table
from torch import Tensor

import tilewright as tw
from tilewright.cli.bench.training import checkpointed, with_lora
from tilewright.cli.console import check_writable, console, describe_machine, device, fail, machine, progress

WARM_UP = 2  # These steps are not timed.
# How far rounding alone may take the enabled model from stock: this many times stock's own distance from float32,
ROUNDING = 3.0
# or these shares of the loss and of the gradients, whichever is more.
FLOORS = {False: (2**-9, 2**-7), True: (0.02, 0.3)}  # The second pair is for FP8.
TABLES_OF_POSITIONS = ("wpe", "position_embeddings", "embed_positions", "positions_embed")


class Outcome(NamedTuple):
    loss: float
    gradients: Tensor  # A sample of each parameter's, in one vector.


class Timing(NamedTuple):
    first_step_s: float
    step_ms: float
    peak_gib: float | None


def compare(
    model: Annotated[
        str, typer.Argument(help="A name on the Hugging Face Hub, or a folder. Only its configuration is read.")
    ],
    lora: Annotated[int | None, typer.Option(min=1, help="Train adapters of this rank on all linear layers.")] = None,
    fp8: Annotated[bool, typer.Option("--fp8", help="Enable it with fp8=True.")] = False,
    batch: Annotated[int, typer.Option(min=1, help="The rows of a step.")] = 2,
    length: Annotated[
        int | None,
        typer.Option(min=2, help="The tokens of a row. By default 2,048, or 64 on a CPU, if the model takes as many."),
    ] = None,
    checkpointing: Annotated[bool, typer.Option("--checkpointing", help="Recompute each layer.")] = False,
    layers: Annotated[int | None, typer.Option(min=1, help="Build only this many layers.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="The steps that are timed, for each.")] = 5,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write the results here.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the times and the memory into this image.")] = None,
) -> None:
    """Train a model with random weights for a few steps, stock and enabled, and compare time, memory and results."""
    check_writable("--json", json_file)
    check_writable("--plot", plot)
    figure = plot and _figure(plot)
    try:
        stock = _build(model, layers, lora, checkpointing)
        ours = _enabled(copy.deepcopy(stock, {id(x): x for x in stock.parameters()}), fp8)
    except (OSError, ValueError, ImportError) as error:
        fail(f"{model}: {error}")
    config = stock.config.get_text_config()
    most = _most_tokens(stock)
    if length is not None and length > most:
        fail(f"--length is {length}, and {model} has positions for only {most} tokens")
    length = length or min(2048 if device().type == "cuda" else 64, most)
    tokens = torch.randint(config.vocab_size, (batch, length), generator=torch.Generator().manual_seed(0)).to(device())
    try:
        timings, differences = _measure(stock, ours, tokens, steps, fp8)
    except torch.OutOfMemoryError:
        fail("the GPU's memory is full: lower --layers, --batch or --length, or use --checkpointing")
    report = tw.hf.explain(ours)
    _print(f"{model}, {config.num_hidden_layers} layers, {batch} x {length} tokens", timings, differences, report)
    agree = all(found <= allowed for found, allowed in differences.values())
    if json_file is not None:
        found = {"machine": machine(), "model": model, "batch": batch, "length": length, "agree": agree}
        found |= {name: x._asdict() for name, x in timings.items()} | {"explain": [row._asdict() for row in report]}
        found |= {f"{name}_difference": {"found": x, "allowed": limit} for name, (x, limit) in differences.items()}
        json_file.write_text(json.dumps(found, indent=1), encoding="utf-8")
    if plot is not None:
        _draw(figure, model, timings).savefig(plot)
    if not agree:
        console.print("The results differ by more than rounding.")
        raise typer.Exit(1)


def _build(name: str, layers: int | None, rank: int | None, checkpointing: bool) -> Any:
    import transformers

    config = transformers.AutoConfig.from_pretrained(name)
    text = config.get_text_config()
    if layers is not None and layers > text.num_hidden_layers:
        raise ValueError(f"--layers is {layers}, and it has only {text.num_hidden_layers}")
    if layers is not None:
        by_layer = {key: x for key, x in vars(text).items() if isinstance(x, list) and len(x) == text.num_hidden_layers}
        vars(text).update({key: x[:layers] for key, x in by_layer.items()})
        text.num_hidden_layers = layers
    # Dropout's masks differ between the two.
    vars(text).update(
        {key: 0.0 for key, x in vars(text).items() if isinstance(x, float) and "drop" in key}, use_cache=False
    )
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if not is_masked and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"its type is {config.model_type}, which is neither a causal nor a masked language model")
    auto = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    with device():
        model = auto.from_config(config, dtype=torch.bfloat16).train()
    if hasattr(model, "kernels_mode"):  # In such a release, `from_pretrained` adds kernels from the Hub by default.
        with contextlib.suppress(ValueError):  # The environment may have turned them off.
            model.set_use_kernels(True)
    model = checkpointed(model) if checkpointing else model
    if rank is None:
        return model
    for name, x in (model := with_lora(model, rank)).named_parameters():
        if ".lora_B." in name:  # At their random size the adapters would swamp the model, and magnify all rounding.
            x.detach().mul_(0.01)
    return model


def _most_tokens(model: Any) -> int:
    """A learned table of positions ends. RoBERTa's starts after its row for padding, and OPT's at an offset."""
    most = sys.maxsize
    for name, x in model.named_modules():
        if isinstance(x, torch.nn.Embedding) and name.endswith(TABLES_OF_POSITIONS):
            first = getattr(x, "offset", 0) if x.padding_idx is None else x.padding_idx + 1
            most = min(most, x.num_embeddings - first)
    return most


def _enabled(model: Any, fp8: bool) -> Any:
    try:
        return tw.hf.enable(model, logits=False, fp8=fp8)
    except ValueError:  # Any other refusal comes again.
        return tw.hf.enable(model, fp8=fp8)


def _measure(
    stock: Any, ours: Any, tokens: Tensor, steps: int, fp8: bool
) -> tuple[dict[str, Timing], dict[str, tuple[float, float]]]:
    """The two share their weights, which a learning rate of 0 leaves as they are, and take their steps in turn."""
    models = {"stock": stock, "tilewright": ours}
    weights = [x for x in stock.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(weights, 0.0, fused=True)
    seconds = {name: list[float]() for name in models}
    peaks = dict[str, float | None]()
    outcomes = {}
    for name in progress([*models] * (WARM_UP + steps), "Training"):
        if tokens.is_cuda:
            torch.cuda.reset_peak_memory_stats()
        start = _clock()
        loss = _both_passes(models[name], tokens)
        optimizer.step()
        seconds[name].append(_clock() - start)
        peaks[name] = torch.cuda.max_memory_allocated() / 2**30 if tokens.is_cuda else None
        outcomes[name] = _outcome(loss, weights)
    timings = {name: Timing(x[0], 1e3 * statistics.median(x[WARM_UP:]), peaks[name]) for name, x in seconds.items()}
    del optimizer
    stock = checkpointed(stock.float()) if stock.supports_gradient_checkpointing else stock.float()
    own = _distances(outcomes["stock"], _outcome(_row_by_row(stock, tokens), weights))
    found = zip(_distances(outcomes["tilewright"], outcomes["stock"]), own, FLOORS[fp8], strict=True)
    return timings, {
        name: (x, max(ROUNDING * usual, floor)) for name, (x, usual, floor) in zip(Outcome._fields, found, strict=True)
    }


def _clock() -> float:
    if device().type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _both_passes(model: Any, tokens: Tensor, share: float = 1.0) -> Tensor:
    loss: Tensor = model(input_ids=tokens, labels=tokens).loss
    (loss * share).backward()
    return loss.detach() * share


def _row_by_row(model: Any, tokens: Tensor) -> Tensor:
    """Runs both passes on one row at a time, so that float32 takes no more memory than the timed steps."""
    return torch.stack([_both_passes(model, row[None], 1 / len(tokens)) for row in tokens]).sum()


def _outcome(loss: Tensor, weights: list[Any], most: int = 2**16) -> Outcome:
    """Samples the gradients, and then clears them. The samples have an odd stride, which meets every column."""
    samples = [x.grad.flatten()[:: x.numel() // most | 1].float().cpu() for x in weights if x.grad is not None]
    for x in weights:
        x.grad = None
    return Outcome(loss.item(), torch.cat(samples))


def _distances(found: Outcome, expected: Outcome) -> tuple[float, float]:
    if found.gradients.shape != expected.gradients.shape:
        return abs(found.loss / expected.loss - 1), float("inf")
    return abs(found.loss / expected.loss - 1), (
        (found.gradients - expected.gradients).norm() / expected.gradients.norm()
    ).item()


def _print(title: str, timings: dict[str, Timing], differences: dict[str, tuple[float, float]], report: object) -> None:
    console.print(f"{title}\n{describe_machine()}", soft_wrap=True)
    table = Table("", "step (ms)", "peak memory (GiB)", "first step (s)", box=None)
    for name, x in timings.items():
        table.add_row(
            name, f"{x.step_ms:.1f}", "" if x.peak_gib is None else f"{x.peak_gib:.2f}", f"{x.first_step_s:.1f}"
        )
    console.print(
        table, f"tilewright runs at {timings['stock'].step_ms / timings['tilewright'].step_ms:.2f} times stock's speed."
    )
    for name, (found, allowed) in differences.items():
        console.print(f"Relative difference in the {name}: {found:.1e}, where rounding allows {allowed:.1e}.")
    console.print(f"\n{report}", soft_wrap=True)


def _figure(path: Path) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        fail("--plot needs Matplotlib, which tilewright's plot extra installs")
    figure = Figure((8, 2.2), layout="constrained")
    if path.suffix[1:].lower() not in (kinds := figure.canvas.get_supported_filetypes()):
        fail(f"--plot {path} must end in one of {', '.join(kinds)}")
    return figure


def _draw(figure: Any, title: str, timings: dict[str, Timing]) -> Any:
    panels = {
        "A step (ms)": [x.step_ms for x in timings.values()],
        "Peak memory (GiB)": [x.peak_gib for x in timings.values()],
    }
    shown = {label: values for label, values in panels.items() if None not in values}  # type: ignore[operator]
    for axes, (label, values) in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown.items(), strict=True):
        axes.bar_label(axes.barh(list(timings), values, color=["0.6", "tab:blue"]), fmt="%.1f", padding=3)
        axes.set(xlabel=label, xmargin=0.15)
        axes.invert_yaxis()
    figure.suptitle(title, parse_math=False)
    return figure
