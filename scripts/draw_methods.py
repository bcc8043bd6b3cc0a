"""Draw docs/images/methods.png: one generated test chart, halved by each pooling method."""

import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

from rankpool.pooling import create_pool, is_global, list_pools

OUTPUT = Path(__file__).parent.parent / "docs" / "images" / "methods.png"
SIDE = 48  # of each quadrant
CONTRAST = 4  # the brightest value; on [0, 1], exponential weights are nearly uniform
COLUMNS = 7


def make_chart() -> Tensor:
    """Rings that alias, light and dark hairlines, and a disc under salt-and-pepper noise."""
    axis = torch.arange(SIDE, dtype=torch.float32)
    rows, columns = torch.meshgrid(axis, axis, indexing="ij")
    rings = 0.5 + 0.5 * torch.cos(math.pi * (rows**2 + columns**2) / (2 * SIDE))
    radius = torch.hypot(rows - SIDE / 2, columns - SIDE / 2)
    lines = (((radius - 17).abs() < 0.5) | (rows == columns) | (columns % 15 == 8)).float()
    draws = torch.rand(SIDE, SIDE)
    noisy = torch.where(draws < 0.1, (draws < 0.05).float(), 0.3 + 0.4 * (radius < 15))
    halves = torch.cat([rings, lines], dim=1), torch.cat([1 - lines, noisy], dim=1)
    return CONTRAST * torch.cat(halves)[None, None]


def main() -> None:
    torch.manual_seed(0)
    chart = make_chart()
    panels = {"input": chart}
    for label, init in (("max", "max"), (".4 .3 .2 .1", [0.4, 0.3, 0.2, 0.1])):
        panels[f"awp ({label})"] = create_pool("awp", init=init)(chart)
    panels["awp (0 0 .2 .8)"] = create_pool("awp", init=[0, 0, 0.2, 0.8])(chart)
    for name in list_pools():
        if name != "awp" and not is_global(name):
            panels[name] = create_pool(name, channels=1)(chart)

    rows = math.ceil(len(panels) / COLUMNS)
    figure = Figure(figsize=(1.6 * COLUMNS, 1.8 * rows), layout="constrained")
    for index, (title, image) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, COLUMNS, index + 1)
        # An untrained convolution has no meaningful scale.
        low, high = (None, None) if title == "strided" else (0, CONTRAST)
        axes.imshow(image[0, 0].detach(), "gray", vmin=low, vmax=high, interpolation="nearest")
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(OUTPUT, dpi=110)


if __name__ == "__main__":
    main()
