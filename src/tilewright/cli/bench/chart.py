"""Draws the benchmark's ratios."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tilewright.cli.console import check_writable, fail

AHEAD, BEHIND = "#2a7ab0", "#c8553d"


class Bar(NamedTuple):
    name: str
    peer: str
    ratio: float


def check_drawable(path: Path | None) -> None:
    """Before the benchmark runs."""
    if path is not None:
        try:
            from matplotlib.backend_bases import FigureCanvasBase
        except ImportError:
            fail("--plot needs Matplotlib, which tilewright's plot extra installs")
        if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
            fail(f"--plot must name a picture, such as a .png, .svg or .pdf file, got {path.name!r}")
        check_writable("--plot", path)


def draw(path: Path, bars: Sequence[Bar], title: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.1 + 0.26 * len(bars)), dpi=110, layout="constrained")
    axes = figure.subplots()
    ratios = [bar.ratio for bar in bars]
    colours = [AHEAD if round(ratio, 2) >= 1 else BEHIND for ratio in ratios]
    drawn = axes.barh([bar.name for bar in bars], ratios, 0.7, color=colours)
    axes.bar_label(drawn, [f"{bar.ratio:.2f}  {bar.peer}" for bar in bars], padding=4)
    axes.axvline(1, color="white", linewidth=1)
    axes.set(
        xlim=(0, 1.3 * max([1, *ratios])), ylim=(len(bars) - 0.4, -0.6), xlabel="Times as fast as the fastest peer"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(path)
