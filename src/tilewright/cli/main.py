"""The command line."""

import typer

from tilewright.cli.bench.command import bench
from tilewright.cli.check import check
from tilewright.cli.tune import tune

app = typer.Typer(
    help="GPU kernels for training transformers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(check)
app.command()(bench)
app.command()(tune)
