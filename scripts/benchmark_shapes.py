"""Time the layer beside max pooling on shapes that are drawn from a seed.

python scripts/benchmark_shapes.py                       # the published table
python scripts/benchmark_shapes.py --seed 1 --each 2x2   # to tune, use another seed
"""

import argparse
import math
import random
import statistics

import torch
from benchmark_layer import FORMATS, print_header, print_row
from timing import describe_machine, time_interleaved
from torch import nn

from rankpool import AWPool2d
from rankpool.ops.geometry import dense
from rankpool.runs.process import run_conditions

WINDOWS = {
    "2x2": (2, 2, 0),
    "3x3/2": (3, 2, 1),
    "3x3/1": (3, 1, 1),
    "4x4": (4, 4, 0),
    "5x5/1": (5, 1, 2),
}
# Each is drawn evenly on a logarithmic scale.
CHANNELS, SIDES, ELEMENTS = (6, 256), (6, 200), (1e5, 4e6)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("windows", nargs="*", help=f"any of {', '.join(WINDOWS)}; default: all")
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--shapes", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=0.3, help="per case")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--each", action="store_true", help="print every case too")
    args = parser.parse_args()
    draws = random.Random(args.seed)
    shapes = [draw_shape(draws) for _ in range(args.shapes)]
    rows = []
    for window in args.windows or WINDOWS:
        rows.append([window])
        for channels, is_last in FORMATS.items():
            ratios = {}
            for shape in shapes:
                theirs, ours = measure(shape, WINDOWS[window], is_last, args)
                ratios[name := "x".join(map(str, shape))] = theirs / ours
                if args.each:
                    print_row(
                        window, channels, name, *(f"{t:.3g}" for t in (theirs, ours, theirs / ours))
                    )
            worst = min(ratios, key=ratios.get)
            mean = statistics.geometric_mean(ratios.values())
            rows[-1] += f"**{mean:.2f}**", f"{ratios[worst]:.2f} ({worst})"
    print(f"{describe_machine(args.device)}. Speed-up over max pooling, forward + backward.\n")
    print_header("window", "channels first, geometric mean", "worst", "channels last", "worst")
    for row in rows:
        print_row(*row)


def draw_shape(draws):
    def between(low, high):
        return round(math.exp(draws.uniform(math.log(low), math.log(high))))

    while True:
        channels, side = between(*CHANNELS), between(*SIDES)
        batch = math.ceil(between(*ELEMENTS) / (channels * side**2))
        if batch <= 1024 and batch * channels * side**2 <= 2 * ELEMENTS[1]:
            return batch, channels, side, side


def measure(shape, geometry, channels_last, args):
    """Median milliseconds of max pooling and of AWP."""
    x = dense(torch.randn(shape, device=args.device).relu(), channels_last).requires_grad_()
    layers = [nn.MaxPool2d(*geometry), AWPool2d(*geometry).to(args.device)]
    upstream = torch.randn_like(layers[0](x))

    def training(layer):
        inputs = x, *layer.parameters()
        return lambda: torch.autograd.grad(layer(x), inputs, upstream)

    timings = time_interleaved(dict(enumerate(map(training, layers))), args.device, args.seconds)
    return [timing.median for timing in timings.values()]


if __name__ == "__main__":
    # As in training, freed memory is kept. Otherwise the allocator's state decides whether each
    # call faults its pages in anew, which takes either layer four times as long.
    with run_conditions():
        main()
