"""Time every pooling method, forward and backward, as a multiple of NCHW max pooling's time.

Prints a Markdown table.
"""

import argparse
from collections.abc import Callable

import torch
from timing import describe_machine, time_interleaved
from torch import Tensor, nn

from rankpool.plugins import load_plugins
from rankpool.pooling import create_pool, is_global, list_pools

LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}


def training_step(pool: nn.Module, x: Tensor) -> Callable[[], object]:
    upstream = torch.randn_like(pool(x))
    inputs = [x, *(parameter for parameter in pool.parameters() if parameter.requires_grad)]
    return lambda: torch.autograd.grad(pool(x), inputs, upstream)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--shape", type=int, nargs=4, metavar=("N", "C", "H", "W"))
    parser.add_argument("--window", type=int, nargs=3, default=(2, 2, 0), metavar=("K", "S", "P"))
    parser.add_argument("--pools", nargs="+", help="default: all")
    parser.add_argument("--plugins", nargs="+", default=[])
    parser.add_argument("--seconds", type=float, default=20, help="the time to spend in all")
    args = parser.parse_args()
    load_plugins(args.plugins)
    shape = args.shape or ((128, 32, 28, 28) if args.device == "cpu" else (128, 64, 112, 112))
    names = list(dict.fromkeys(["max", *(args.pools or list_pools())]))

    torch.manual_seed(0)
    values = torch.randn(shape, device=args.device).relu()
    steps = {}
    for layout, memory_format in LAYOUTS.items():
        x = values.clone(memory_format=memory_format).requires_grad_()
        for name in names:
            pool = create_pool(name, shape[1], *args.window).to(args.device)
            steps[name, layout] = training_step(pool, x)
    timings = time_interleaved(steps, args.device, args.seconds)
    milliseconds = {key: timing.median for key, timing in timings.items()}

    baseline = milliseconds["max", "NCHW"]
    print(describe_machine(args.device))
    print(f"{'x'.join(map(str, shape))}; NCHW max pooling takes {baseline:.2f} ms.\n")
    print("| method | NCHW | NHWC |\n| --- | ---: | ---: |")
    for name in sorted(names, key=lambda name: (is_global(name), milliseconds[name, "NCHW"])):
        ratios = (f"{milliseconds[name, layout] / baseline:.2f}" for layout in LAYOUTS)
        print(f"| `{name}` | {' | '.join(ratios)} |")


if __name__ == "__main__":
    main()
