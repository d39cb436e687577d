"""Draw the five block-sparse patterns: python examples/draw_patterns.py docs/patterns.png"""

import argparse

import torch
from matplotlib import pyplot

from tilewright.sparse import patterns

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("picture")
arguments = parser.parse_args()

torch.manual_seed(0)
layouts = {
    "sliding_window": patterns.sliding_window(1024, 64),
    "fixed": patterns.fixed(1024, 64),
    "variable": patterns.variable(1024, 64, local=(2, 4, 5)),
    "longformer": patterns.longformer(1024, 64, global_at=(0, 9)),
    "bigbird": patterns.bigbird(1024, 64),
}
figure, panels = pyplot.subplots(1, len(layouts), figsize=(13, 2.9), layout="constrained")
for panel, (name, layout) in zip(panels, layouts.items(), strict=True):
    layout.plot(panel)
    panel.set(title=name, xticks=[], yticks=[])
figure.savefig(arguments.picture, dpi=80)
