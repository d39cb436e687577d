"""Train a Llama-style language model on a text file, byte by byte. It sizes itself to the machine.

Under torchrun it trains with FSDP2, and the processes divide the batch among them.
"""

import argparse
import dataclasses
import hashlib
import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

import checkpoint
import parallel
import torch
from model import Model, Size, sparse_layout
from options import at_least
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from text import read_text
from torch import Tensor

import tilewright as tw

PATTERNS = ("sliding_window", "fixed", "variable", "longformer", "bigbird")
UNTIMED_STEPS = 3  # these compile the kernels
WARM_UP, DECAY_FROM = 10, 50  # steps; the schedule does not follow --steps, so that a run can be made longer
PROMPT, SAMPLE = 64, 200  # bytes


class Run(NamedTuple):
    size: Size
    batch: int
    length: int
    steps: int
    learning_rate: float


def sized_for(device: torch.device, experts: int, pattern: str, small: bool = False) -> Run:
    if device.type == "cpu":
        run = Run(Size(128, 2, 2, 1, 256, block=16), 8, 128, 200, 4e-3)
    elif (gigabytes := torch.cuda.get_device_properties(device).total_memory / 1e9) < 15 or small:
        run = Run(Size(768, 8, 6, 2, 2048), 4, 1024, 200, 3e-4)
    else:
        run = Run(Size(1536, 12, 12, 4, 4096), 8 if gigabytes > 35 else 2, 2048, 100, 1e-4)
    layers = max(run.size.layers // 3, 2) if experts else run.size.layers  # experts multiply a layer's parameters
    return run._replace(size=dataclasses.replace(run.size, experts=experts, layers=layers, pattern=pattern))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, metavar="FILE", help="text to train on (default: Python's language reference)"
    )
    parser.add_argument("--encoding", metavar="NAME", help="of that text, such as cp1250 (default: detected)")
    parser.add_argument("--steps", type=at_least(1), metavar="N", help="default: 200 on a CPU, 100 on a large GPU")
    parser.add_argument("--kernels", choices=("tilewright", "torch"), default="tilewright")
    parser.add_argument("--small", action="store_true", help="on a large GPU, train the model meant for a small one")
    parser.add_argument("--fp8", action="store_true", help="multiply in FP8 in the projections, MLPs and experts")
    parser.add_argument("--hybrid", action="store_true", help="use the gated delta rule in three of four layers")
    parser.add_argument("--experts", type=at_least(0), default=0, metavar="N", help="replace each MLP with N experts")
    parser.add_argument(
        "--sparse", choices=PATTERNS, metavar="PATTERN", help=f"block-sparse attention: {', '.join(PATTERNS)}"
    )
    parser.add_argument(
        "--context-parallel", type=at_least(1), default=1, metavar="N", help="split each sequence over N processes"
    )
    parser.add_argument(
        "--expert-parallel", type=at_least(1), default=1, metavar="N", help="split the experts over N processes"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the losses and the speed here")
    parser.add_argument("--save", type=Path, metavar="DIR", help="keep the latest checkpoint here")
    parser.add_argument("--save-every", type=at_least(1), default=50, metavar="N", help="steps (default: %(default)s)")
    parser.add_argument("--resume", type=Path, metavar="DIR", help="go on from this checkpoint, up to --steps in all")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def check_parallel(arguments: argparse.Namespace) -> None:
    context = arguments.context_parallel
    experts = arguments.expert_parallel
    processes = parallel.process_count()
    for option, count in (("--context-parallel", context), ("--expert-parallel", experts)):
        if processes % count:
            raise SystemExit(
                f"error: {option} {count} needs a multiple of {count} processes, not {processes}: "
                f"start it with torchrun --nproc-per-node {count}"
            )
        if count > 1 and arguments.kernels == "torch":
            raise SystemExit(f"error: {option} needs tilewright's kernels, not --kernels torch")
    if experts > 1 and (not arguments.experts or arguments.experts % experts):
        raise SystemExit(f"error: --expert-parallel {experts} needs --experts to be a multiple of {experts}")
    if arguments.fp8 and arguments.kernels == "torch":
        raise SystemExit("error: --fp8 needs tilewright's kernels, not --kernels torch")
    if context > 1 and arguments.sparse:
        raise SystemExit("error: --context-parallel cannot split block-sparse attention: leave out --sparse")
    if context > 1 and arguments.hybrid:
        raise SystemExit("error: --context-parallel cannot split a recurrence: leave out --hybrid")


def load_tokens(path: Path | None, length: int, encoding: str | None = None) -> Tensor:
    data = bytearray(read_text(path, encoding).encode())
    if len(data) <= length:
        raise SystemExit(
            f"error: {path} is too short: it has {len(data)} bytes of text, and training needs {length + 1}"
        )
    return torch.frombuffer(data, dtype=torch.uint8)


def check_results_file(arguments: argparse.Namespace) -> None:
    """Before training, so that neither its results nor its inputs are lost."""
    path = arguments.json
    existed = arguments.json.exists()
    if existed and arguments.data and path.samefile(arguments.data):
        raise SystemExit(f"error: --json would overwrite {arguments.data}, the text to train on")
    for folder in filter(None, (arguments.save, arguments.resume)):
        if any(saved.resolve() in path.resolve().parents for saved in checkpoint.saved_in(folder)):
            raise SystemExit(f"error: --json would write into a checkpoint in {folder}")
    try:
        path.open("a").close()
    except OSError as error:
        raise SystemExit(f"error: cannot write {path}: {error.strerror}") from None
    if not existed:
        path.unlink()


def mixed_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def describe_kernels(model: Model, run: Run, device: torch.device) -> str:
    block, size = model.blocks[-1], run.size
    x = torch.zeros(run.batch, run.length, size.width, device=device)
    q = x.unflatten(2, (size.heads, -1)).transpose(1, 2)
    k = q[:, : size.key_heads]
    layout = sparse_layout(size, run.length, device) if size.pattern else None
    with mixed_precision(device):
        found = {
            "attention": tw.explain(tw.attention, q, k, k, causal=True, layout=layout),
            "linear layers": tw.explain(block.qkv, x),
            "experts" if size.experts else "MLP": tw.explain(block.mlp, x),
            "norms": tw.explain(block.attention_norm, x),
            "loss": tw.explain(tw.linear_cross_entropy, x, model.head.weight, x[..., 0].long()),
        }
        if size.hybrid:
            found["delta rule"] = tw.explain(tw.delta_rule, *[q.transpose(1, 2)] * 3, None, x[..., : size.heads])
    return ", ".join(f"{name} on {explanation.backend}" for name, explanation in found.items())


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def optimizer_for(model: Model, run: Run, ranks: parallel.Alone) -> torch.optim.Optimizer:
    return torch.optim.AdamW(ranks.shard_model(model), run.learning_rate, betas=(0.9, 0.95), fused=True)


def window_starts(length: int, run: Run, generator: torch.Generator) -> Tensor:
    """No byte comes again before all the others have come."""
    windows, needed = (length - 1) // run.length, run.steps * run.batch
    order = torch.cat([torch.randperm(windows, generator=generator) for _ in range(0, needed, windows)])
    return order[:needed].view(run.steps, run.batch, 1) * run.length


def train(
    model: Model, tokens: Tensor, run: Run, arguments: argparse.Namespace, ranks: parallel.Alone
) -> tuple[list[float], float]:
    """Returns each step's loss, and the tokens a second."""
    device = tokens.device
    generator = torch.Generator().manual_seed(arguments.seed)
    optimizer = optimizer_for(model, run, ranks)
    settings = settings_of(run, arguments.seed, tokens)
    earlier = checkpoint.resume(arguments.resume, model, optimizer, settings) if arguments.resume else []
    if len(earlier) >= run.steps:
        raise SystemExit(f"error: {arguments.resume} has had {len(earlier)} steps already: pass a larger --steps")
    starts = window_starts(len(tokens), run, generator).to(device)
    positions = ranks.own_positions(torch.arange(run.length, device=device))
    losses = []
    untimed = min(len(earlier) + UNTIMED_STEPS, run.steps - 1)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, disable=ranks.rank > 0) as progress:
        task = progress.add_task("compiling", total=run.steps, completed=len(earlier))
        for step in range(len(earlier), run.steps):
            if step == untimed:
                start = now(device)
            for group in optimizer.param_groups:
                group["lr"] = run.learning_rate * min((step + 1) / WARM_UP, 1, (DECAY_FROM / (step + 1)) ** 0.5)
            places = ranks.own_rows(starts[step]) + positions
            last = step == run.steps - 1
            with mixed_precision(device):
                given, following = tokens[places].long(), tokens[places + 1].long()
                if step == len(earlier) and ranks.size == 1:  # The first step's kernels then compile side by side.
                    tw.precompile(model, given, positions, following, None)
                loss, balance_loss = model(given, positions, following, ranks.context_group)
            (loss + 0.01 * balance_loss).backward()
            ranks.clip_gradients(model, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(ranks.mean(loss.detach()))
            if step >= untimed and (step % 10 == 0 or last):  # reading the loss waits for the GPU
                speed = (step + 1 - untimed) * run.batch * run.length / (now(device) - start)
                progress.update(task, description=f"loss {losses[-1].item():.3f}  {speed:,.0f} tokens/s")
            if arguments.save and ((step + 1) % arguments.save_every == 0 or last):
                checkpoint.save(
                    arguments.save, model, optimizer, settings, earlier + torch.stack(losses).tolist(), ranks
                )
            progress.advance(task)
    return earlier + torch.stack(losses).tolist(), speed


def settings_of(run: Run, seed: int, tokens: Tensor) -> dict[str, object]:
    """What a resumed run must share with the saved one to follow its curve."""
    text = hashlib.sha256(tokens.cpu().numpy()).hexdigest()[:12]
    size = {name: x for name, x in dataclasses.asdict(run.size).items() if name != "fp8"}  # which a run may switch
    return size | {"batch": run.batch, "length": run.length, "seed": seed, "text's hash": text}


@torch.no_grad()
def sample(model: Model, prompt: Tensor) -> str:
    text = prompt.long()[None]
    positions = torch.arange(len(prompt), device=prompt.device)
    for _ in range(SAMPLE):
        with mixed_precision(text.device):
            logits, _ = model(text[:, -len(prompt) :], positions)
        text = torch.cat([text, torch.multinomial((logits[:, -1] / 0.7).softmax(1), 1)], 1)
    decoded = bytes(text[0].tolist()).decode(errors="replace")
    return "".join(character if character.isprintable() or character == "\n" else " " for character in decoded)


def peak_memory(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
    if sys.platform == "win32":
        return "not measured"
    import resource

    return (
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == 'darwin' else 2**20):.1f} GiB"
    )


def main() -> None:
    arguments = parse_arguments()
    check_parallel(arguments)
    sys.stdout.reconfigure(errors="replace")
    ranks = parallel.start(arguments.context_parallel, arguments.expert_parallel)
    try:
        run_on(ranks, arguments)
    finally:
        ranks.close()
    ranks.exit()


def run_on(ranks: parallel.Alone, arguments: argparse.Namespace) -> None:
    device = ranks.device
    say = print if ranks.rank == 0 else lambda *_: None
    run = sized_for(device, arguments.experts, arguments.sparse or "", arguments.small)
    if arguments.fp8 and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise SystemExit(f"error: --fp8 needs compute capability 8.9, which {torch.cuda.get_device_name(device)} lacks")
    run = run._replace(size=dataclasses.replace(run.size, fp8=arguments.fp8, hybrid=arguments.hybrid))
    batch = run.batch + -run.batch % ranks.replicas
    length = run.length + -run.length % (2 * arguments.context_parallel)
    run = run._replace(steps=arguments.steps or run.steps, batch=batch, length=length)
    tokens = load_tokens(arguments.data, run.length, arguments.encoding).to(device)
    if arguments.json and ranks.rank == 0:
        check_results_file(arguments)
    if arguments.save:
        checkpoint.check_folder(arguments.save, arguments.resume)
    torch.manual_seed(arguments.seed)
    with device:
        model = Model(run.size, arguments.kernels == "torch", ranks.expert_group)
    parameters = sum(x.numel() * (arguments.expert_parallel if x.ndim == 3 else 1) for x in model.parameters())
    where = device.type if ranks.size == 1 else f"{ranks.size} {device.type} processes with FSDP2"
    say(f"{parameters / 1e6:.1f} M parameters on {where}; {run.batch} x {run.length} of {len(tokens):,} bytes a step")
    say("Kernels:", "stock PyTorch" if arguments.kernels == "torch" else describe_kernels(model, run, device))
    losses, speed = train(model, tokens, run, arguments, ranks)
    say(f"Loss {losses[0]:.3f} -> {losses[-1]:.3f}; {speed:,.0f} tokens/s; peak memory {peak_memory(device)}")
    if arguments.json and ranks.rank == 0:
        arguments.json.write_text(json.dumps({"losses": losses, "tokens_per_second": speed}) + "\n")
    say(f"Sample:\n{sample(model, tokens[:PROMPT])}")


if __name__ == "__main__":
    main()
