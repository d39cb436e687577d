"""Draws the benchmark's ratios."""

from collections.abc import Sequence
from pathlib import Path

from tilewright.cli.bench.contest import Result
from tilewright.cli.bench.labels import PEERS, label
from tilewright.cli.console import check_writable, fail

AHEAD, BEHIND = "#2a7ab0", "#c8553d"


def check_drawable(path: Path | None) -> None:
    """Fails unless the chart can be drawn and saved. This is asked before the benchmark runs."""
    if path is not None:
        try:
            from matplotlib.backend_bases import FigureCanvasBase
        except ImportError:
            fail("--plot needs Matplotlib, which tilewright's plot extra installs")
        if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
            fail(f"--plot must name a picture, such as a .png, .svg or .pdf file, got {path.name!r}")
        check_writable("--plot", path)


def draw(path: Path, results: Sequence[Result], title: str) -> None:
    from matplotlib.figure import Figure

    bars = [
        (label(x.name), PEERS.get(x.fastest_peer, x.fastest_peer), x.ratio)
        for x in results
        if x.fastest_peer and x.ratio
    ]
    figure = Figure(figsize=(11, 1.1 + 0.26 * len(bars)), dpi=110, layout="constrained")
    axes = figure.subplots()
    ratios = [ratio for _, _, ratio in bars]
    colours = [AHEAD if round(ratio, 2) >= 1 else BEHIND for ratio in ratios]
    drawn = axes.barh([name for name, _, _ in bars], ratios, 0.7, color=colours)
    axes.bar_label(drawn, [f"{ratio:.2f}  {peer}" for _, peer, ratio in bars], padding=4)
    axes.axvline(1, color="white", linewidth=1)
    axes.set(
        xlim=(0, 1.9 * max([1, *ratios])),
        ylim=(len(bars) - 0.4, -0.6),
        xlabel="Times as fast as the fastest peer that was timed",
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(path)
