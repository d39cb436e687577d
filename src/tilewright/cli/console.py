"""What the commands share: where they print, how they fail, and the machine they are on."""

import importlib.metadata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, NoReturn, TypeVar

import torch
import typer
from rich.console import Console
from rich.progress import track

import tilewright as tw
from tilewright.core.backends import BACKENDS, why_not_here
from tilewright.core.dispatch import as_chip
from tilewright.runtime.target import has_triton, target_of

T = TypeVar("T")
Chip = Annotated[str | None, typer.Option(help="Run the code of compute capability 8.0, 8.6 or 8.9 on this GPU.")]

console = Console(highlight=False, markup=False)
errors = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)


def fail(message: str) -> NoReturn:
    errors.print(f"error: {message}")
    raise typer.Exit(2)


def progress(items: Sequence[T], description: str) -> Iterable[T]:
    return track(items, description, console=errors, transient=True, disable=not errors.is_terminal)


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def run_as(context: typer.Context, chip: str | None) -> None:
    """Makes the GPU run this chip's code until the command ends."""
    if chip is None:
        return
    if device().type != "cuda":
        fail("--as-chip needs a GPU to run that chip's code")
    context.with_resource(as_chip(chip))
    try:
        target_of(device())
    except ValueError as error:
        fail(str(error))


def machine() -> dict[str, str]:
    target = target_of(device())
    return {
        "device": target.name if target and torch.cuda.is_available() else "CPU",
        "tilewright": tw.__version__,
        "PyTorch": str(torch.__version__),
        "Triton": importlib.import_module("triton").__version__ if has_triton() else "absent",
    }


def describe_machine() -> str:
    found = machine()
    return f"{found.pop('device')}; " + ", ".join(f"{name} {version}" for name, version in found.items())


def kernel_backends(asked: str | None) -> list[str]:
    """The backends with kernels that can run here, fastest first, or just the one asked for."""
    if asked is None:
        return [name for name in BACKENDS[:-1] if why_not_here(name, device()) is None]
    if asked not in BACKENDS[:-1]:
        fail(f"--backend must be hopper, ampere or portable, got {asked!r}")
    if reason := why_not_here(asked, device()):
        fail(f"the {asked} backend cannot run here: {reason}")
    return [asked]


def matching(names: Iterable[str], filters: Sequence[str] | None) -> list[str]:
    """The names that contain any of the filters. A filter that matches nothing is an error."""
    names = list(names)
    for text in filters or ():
        if not any(text in name for name in names):
            groups = ", ".join(dict.fromkeys(name.split("/")[0] for name in names))
            fail(f"no case's name contains {text!r}; they start with {groups}")
    return [name for name in names if not filters or any(text in name for text in filters)]


def check_writable(option: str, path: Path | None) -> None:
    """Fails unless the file can be written. This is asked before the work, so that no result is lost."""
    if path is not None:
        existed = path.exists()
        try:
            path.open("a").close()
        except OSError as error:
            fail(f"cannot write {option} {path}: {error.strerror}")
        if not existed:
            path.unlink()
