"""The command line."""

from typing import Annotated

import typer

import tilewright as tw
from tilewright.cli.bench.command import bench
from tilewright.cli.check import check
from tilewright.cli.compare import compare
from tilewright.cli.tune import tune

app = typer.Typer(
    help="GPU kernels for training transformers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(check)
app.command()(compare)
app.command()(bench)
app.command()(tune)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"tilewright {tw.__version__}")
        raise typer.Exit()


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and stop.")
    ] = False,
) -> None:
    pass
