"""Fills in the manual's and the README's figures, and draws the charts, from the benchmark's rows in h100.json.

`python docs/generate.py FILE` first merges in the rows that `tilewright bench --json FILE` measured at this commit.
"""

import json
import re
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tilewright.cli.bench import chart
from tilewright.cli.bench.contest import OURS, WITH_LOGITS, Result
from tilewright.cli.bench.labels import PEERS, label

DOCS = Path(__file__).parent
BLOCK = re.compile(r"(<!-- (\w+) (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)  # a kind of table, and its rows' pattern
CHARTED = (
    r"attention/.*ward/(plain-(2048|8192)-causal|documents|bias|head-64)$|matmul/forward/(8192|16384x3072)|loss/|mlp/1024"
    r"|grouped/forward/128-experts-131072x1536|moe/128|sparse/(dsd|attention/forward)/block-128"
)
STEPS = {OURS: chart.AHEAD, "compiled": "#e0a030", "Unsloth": "#b06ab3", "Liger": "#6aa56e", "stock": "#999999"}
PAGES = [DOCS.parent / "README.md", *(DOCS / name for name in ("performance.md", "benchmarks.md", "fp8.md"))]
HEADLINES = {
    "A Llama-3.2-1B step with LoRA": "job/lora$",
    "A Llama-3-8B step with LoRA": "job/lora-8b",
    "The same over weights in NF4": "job/qlora",
    "A Qwen3-30B-A3B step with LoRA": "job/lora-experts",
    "A Qwen3-0.6B step on 8 answers to one prompt": "job/shared",
    "A Llama-3.2-1B step with 45% padding": "job/padded",
    "A Qwen3-0.6B step with float32 weights": "job/float32",
    "A Qwen3-30B-A3B step": "model/qwen3-30b",
    "A Llama-3-8B step": "model/llama-3-8b$",
    "A Qwen3-0.6B step": "model/qwen3-0.6b$",
    "Attention at head size 128, forward": "attention/forward/plain",
    "Attention at head size 128, backward": "attention/backward/plain",
    "A large linear layer's products": "matmul/(forward|dx|dw)/",
}


@dataclass
class Stored(Result):
    commit: str = ""
    machine: dict[str, str] = field(default_factory=dict)


def load() -> list[Stored]:
    rows = json.loads((DOCS / "h100.json").read_text())
    return [Stored(**{k: x for k, x in row.items() if k != "ratio"}) for row in rows]


def merge(measured: Path, commit: str, into: Path) -> None:
    """A row replaces the stored one of its name, and the others stay."""
    found, rows = json.loads(measured.read_bytes()), {row["name"]: row for row in json.loads(into.read_bytes())}
    rows |= {row["name"]: row | {"commit": commit, "machine": found["machine"]} for row in found["cases"]}
    into.write_text("[\n" + ",\n".join(map(json.dumps, rows.values())) + "\n]\n")


def markdown(*rows: list[str]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def speed(row: Stored, who: str) -> str:
    time = row.milliseconds[who]
    return f"{row.flop / time / 1e9:.0f}" if row.flop else f"{time * 1e3:,.0f} µs" if time < 10 else f"{time:.1f} ms"


def table(rows: list[Stored]) -> str:
    lines = [["Work", "Ours", "Ratio", "Peers, fastest first", "Host µs: ours, fastest peer's", "Commit"]]
    for row in rows:
        peers = sorted(row.milliseconds.keys() - {OURS}, key=row.milliseconds.get)
        hosts = [f"{row.host_milliseconds[who] * 1e3:.0f}" for who in (OURS, *peers[:1])]
        memory = ", ".join(f"{who} {size / 2**20:,.0f}" for who, size in row.memory_bytes.items())
        notes = [", ".join(f"{who} {speed(row, who)}" for who in peers), memory and f"MiB: {memory}", row.remark]
        ratio = f"{row.ratio:.2f}" if row.ratio else ""
        cells = [speed(row, OURS), ratio, "; ".join(filter(None, notes)), ", ".join(hosts), row.commit]
        lines.append([label(row.name), *cells])
    return markdown(*lines)


def means(rows: list[Stored]) -> dict[str, float]:
    """The geometric mean of the ratios to each peer that all the rows have."""
    peers = [who for who in rows[0].milliseconds if who not in (OURS, WITH_LOGITS)]
    shared = [who for who in peers if all(who in x.milliseconds for x in rows)]
    ratios = {"the fastest peer": [x.ratio for x in rows]} if len({x.fastest_peer for x in rows}) > 1 else {}
    ratios |= {who: [x.milliseconds[who] / x.milliseconds[OURS] for x in rows] for who in shared}
    return {who: statistics.geometric_mean(found) for who, found in ratios.items()}


def mean(rows: list[Stored]) -> str:
    return f"{table(rows)}\nGeometric mean: {', '.join(f'{x:.2f} of {who}' for who, x in means(rows).items())}.\n"


def headline(rows: list[Stored]) -> str:
    names, lines = {"compiled": "`torch.compile`", "sdpa": "stock"}, [["Work", "Our speed, as a multiple of"]]
    for work, pattern in HEADLINES.items():
        found = sorted(means([x for x in rows if re.match(pattern, x.name)]).items(), key=lambda pair: pair[1])
        lines.append([work, ", ".join(f"{names.get(who, who)} {x:.2f}" for who, x in found)])
    return markdown(*lines)


def contenders(row: Stored) -> dict[str, tuple[float, float]]:
    """Milliseconds and GiB."""
    named = {"sdpa": "stock", "eager": "stock"}
    return {named.get(who, who): (time, row.memory_bytes[who] / 2**30) for who, time in row.milliseconds.items()}


def model(row: Stored) -> str:
    return f"{label(row.name).partition(': ')[2]}, {row.remark}"


def steps(rows: list[Stored]) -> str:
    names = {OURS: "`logits=False`", WITH_LOGITS: "Plain `enable`", "stock": "Stock", "compiled": "Compiled"}
    timed = dict.fromkeys([OURS, *(who for row in rows for who in contenders(row))])
    lines = [["Model", *(names.get(who, who) for who in timed), "Ratio", "Commit"]]
    for row in rows:
        found = {who: f"{time:.0f}, {memory:.1f}" for who, (time, memory) in contenders(row).items()}
        cells = [found.get(who, "refused" if who in row.refused else "") for who in timed]
        lines.append([model(row), *cells, f"{row.ratio:.2f}" if row.ratio else "", row.commit])
    return markdown(*lines)


def swept(rows: list[Stored]) -> str:
    lines = [["Work", "Shapes", "Geometric mean", "The worst"]]
    for kind in dict.fromkeys(x.name.split("/")[1] for x in rows):
        ratios = sorted((x.ratio, x.name.split("/")[2]) for x in rows if x.name.split("/")[1] == kind)
        worst = "; ".join(f"{ratio:.2f} on {shape}" for ratio, shape in ratios[:3])
        lines.append([kind, str(len(ratios)), f"{statistics.geometric_mean(x for x, _ in ratios):.2f}", worst])
    return markdown(*lines)


TABLES = {"swept": swept, "table": table, "mean": mean, "steps": steps, "headline": headline}


def curves(name: str) -> dict[str, dict[str, list[float]]]:
    found: dict[str, dict[str, list[float]]] = {}
    for title, curve in json.loads((DOCS / name).read_text()).items():
        found.setdefault(title.split(", ")[0], {})[title.split(", ", 1)[1]] = curve
    return found


def losses(name: str) -> str:
    lines = []
    for kind, runs in curves(name).items():
        first, *others = (statistics.mean(curve[-100:]) for curve in runs.values())
        lines.append([kind, f"{first:.4f}", *(f"{x:.4f} ({x / first - 1:+.1%})" for x in others)])
    return markdown(["Mean loss of the last 100 steps", *runs], *lines)


def draw_losses(path: Path, name: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), dpi=110, layout="constrained")
    for axes, (kind, runs) in zip(figure.subplots(1, 2, sharey=True), curves(name).items(), strict=True):
        for (run, curve), style in zip(runs.items(), ("-", "--", ":"), strict=True):
            steps = range(20, len(curve) + 1, 5)
            axes.plot(steps, [statistics.mean(curve[i - 20 : i]) for i in steps], style, label=run)
        axes.set(title=kind, xlabel="Step", ylabel="Loss, the mean of 20 steps")
    axes.legend(frameon=False)
    figure.savefig(path)


def filled(page: str, results: list[Stored]) -> str:
    def fill(block: re.Match[str]) -> str:
        rows = [x for x in results if re.match(block[3], x.name)]
        text = losses(block[3]) if block[2] == "losses" else TABLES[block[2]](rows)
        return f"{block[1]}\n{text}\n{block[4]}"

    return BLOCK.sub(fill, page)


def draw_steps(path: Path, rows: list[Stored], title: str) -> None:
    from matplotlib.figure import Figure

    bars = [(n, who) for n, row in enumerate(rows) for who in STEPS if who in contenders(row)]
    places = {bar: index + 0.7 * bar[0] for index, bar in enumerate(bars)}  # A gap follows each row's bars.
    figure = Figure(figsize=(11, 1.2 + 0.23 * max(places.values())), dpi=110, layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, (axes, unit) in enumerate(zip(panels, ("Milliseconds a step", "Peak memory, GiB"), strict=True)):
        for who, colour in STEPS.items():
            found = {place: contenders(rows[n])[who][panel] for (n, other), place in places.items() if other == who}
            name = "stock Transformers" if who == "stock" else PEERS.get(who, who)
            drawn = axes.barh(list(found), list(found.values()), 0.9, color=colour, label=None if panel else name)
            axes.bar_label(drawn, fmt="%.1f" if panel else "%.0f", padding=3, fontsize=9)
        axes.set(xlabel=f"{unit} (less is better)", ylim=(max(places.values()) + 1, -1))
        axes.spines[["top", "right"]].set_visible(False)
    middles = [statistics.mean(place for bar, place in places.items() if bar[0] == n) for n in range(len(rows))]
    panels[0].set_yticks(middles, [model(row).replace(", ", ",\n", 1) for row in rows])
    figure.legend(loc="outside lower center", ncols=len(STEPS), frameon=False)
    figure.suptitle(title)
    figure.savefig(path)


if __name__ == "__main__":
    for file in sys.argv[1:]:
        head = subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=DOCS, text=True).strip()
        merge(Path(file), head, DOCS / "h100.json")
    results = load()
    for page in PAGES:
        page.write_text(filled(page.read_text(), results))
    draw_losses(DOCS / "fp8.png", "fp8-losses.json")
    models = [x for kind in ("job/", "model/") for x in results if x.name.startswith(kind) and x.ratio]
    device = results[0].machine["device"]
    draw_steps(DOCS / "steps.png", models, f"A training step; {device}")
    chart.draw(DOCS / "speed.png", [x for x in results if re.match(CHARTED, x.name)], device)
