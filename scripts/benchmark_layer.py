"""Time rank pooling beside torch's own pooling, and print Markdown tables.

python scripts/benchmark_layer.py                 # everything, on the GPU if there is one
python scripts/benchmark_layer.py 2x2 tiny --no-compile
python scripts/benchmark_layer.py --results layer.json --chart layer.png
"""

import argparse
import copy
import functools
import itertools
import json
import os
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
import torchvision
from matplotlib.figure import Figure
from timing import describe_machine, time_interleaved
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import rankpool
from rankpool import functional
from rankpool.ops import make_window, sorting
from rankpool.ops.geometry import dense, unfold, whole_map


class Case(NamedTuple):
    name: str
    shape: tuple[int, ...]
    geometry: tuple[int, ...] = ()  # kernel size, stride and padding; empty for global pooling
    dtype: torch.dtype = torch.float32
    per_channel: bool = False


HALVE, STEM, SAME = (2, 2, 0), (3, 2, 1), (3, 1, 1)
CASES = {
    "2x2": [
        Case("2x2, VGG", (8, 128, 112, 112), HALVE),
        Case("2x2, small CNN", (128, 32, 28, 28), HALVE),
        Case("2x2, LeNet", (128, 6, 28, 28), HALVE),
        Case("2x2, batch 1", (1, 64, 224, 224), HALVE),
        Case("2x2, odd, RGB", (16, 3, 225, 225), HALVE),
        Case("2x2, odd, small maps", (672, 64, 7, 7), HALVE),
    ],
    "types": [
        Case("2x2, bfloat16", (32, 64, 56, 56), HALVE, torch.bfloat16),
        Case("2x2, float16", (32, 64, 56, 56), HALVE, torch.float16),
        Case("2x2, per channel", (32, 64, 56, 56), HALVE, per_channel=True),
    ],
    "3x3": [
        Case("3x3 stride 2, ResNet", (16, 64, 112, 112), STEM),
        Case("3x3 stride 2, batch 1", (1, 64, 112, 112), STEM),
        Case("3x3 stride 2, odd, RGB", (1, 3, 225, 225), STEM),
        Case("3x3 stride 1, Inception", (32, 192, 28, 28), SAME),
        Case("3x3 stride 1, small maps", (32, 512, 7, 7), SAME),
    ],
    "other": [
        Case("1d, 2", (32, 64, 4096), HALVE),
        Case("1d, 3 stride 2", (32, 64, 1001), STEM),
        Case("2x2x2", (4, 32, 16, 56, 56), HALVE),
        Case("5x5 stride 1, YOLO", (8, 256, 20, 20), (5, 1, 2)),
    ],
    "global": [
        Case("global 4x4", (128, 512, 4, 4)),
        Case("global 7x7", (32, 512, 7, 7)),
        Case("global 14x14", (32, 256, 14, 14)),
        Case("global 56x56", (4, 64, 56, 56)),
    ],
    "tiny": [
        Case("tiny 2x2", (1, 4, 8, 8), HALVE),
        Case("tiny 3x3 stride 2", (1, 4, 8, 8), STEM),
    ],
}
MAX_POOLS = F.max_pool1d, F.max_pool2d, F.max_pool3d
RANK_POOLS = functional.rank_pool1d, functional.rank_pool2d, functional.rank_pool3d
LAYERS = rankpool.AWPool1d, rankpool.AWPool2d, rankpool.AWPool3d
FORMATS = {"first": False, "last": True}
MODEL_BATCHES = {"resnet18": 16, "vgg16": 4}


def main():
    groups = [*CASES, "models"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(groups)}; default: all")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=1.0, help="per row")
    parser.add_argument("--no-compile", action="store_true", help="skip compiled max pooling")
    parser.add_argument("--results", type=Path, help="a JSON file that collects rows over runs")
    parser.add_argument("--chart", type=Path, help="draw the speed-ups to this image")
    args = parser.parse_args()
    if unknown := set(args.groups) - set(groups):
        parser.error(f"unknown group {unknown.pop()!r}: choose from {', '.join(groups)}")

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints between the rows
    torch.manual_seed(0)
    machine = describe_machine(args.device)
    saved = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    rows = saved.setdefault(machine, {})
    cases = [case for group in args.groups or groups for case in CASES.get(group, [])]
    print(f"{machine}. Median milliseconds for forward + backward.\n")
    if cases:
        print_header(
            "case", "shape", "channels", "baseline", "compiled", "unfold + sort", "floor",
            "function", "module", "speed-up", "inference speed-up", "peak memory",
        )  # fmt: skip
    for case, channels in itertools.product(cases, FORMATS):
        row = rows[f"{case.name}/{channels}"] = measure_case(case, FORMATS[channels], args)
        print_case(case, channels, row)
    if "models" in (args.groups or groups):
        compare_models(args)
    if args.results:
        args.results.write_text(json.dumps(saved, indent=1))
    if args.chart:
        draw(rows, machine, args.chart)


def measure_case(case, channels_last, args):
    """The baseline is max pooling, or for global pooling `torch.sort` and a weighted sum."""
    dims, channels = len(case.shape) - 2, case.shape[1] if case.per_channel else None
    x = torch.randn(case.shape, device=args.device).relu().to(case.dtype)
    x = dense(x, channels_last).requires_grad_()
    if case.geometry:
        window = make_window(dims, *case.geometry)
        layer = LAYERS[dims - 1](*case.geometry, channels=channels).to(args.device)
    else:
        window = whole_map(case.shape[2:])
        layer = rankpool.GlobalAWPool2d(case.shape[2:], init="gaussian").to(args.device)
    weights = layer.weights.detach().requires_grad_()

    def function(x):
        if case.geometry:
            return RANK_POOLS[dims - 1](x, weights, *case.geometry)
        return functional.global_rank_pool2d(x, weights)

    def max_pool(x):
        return MAX_POOLS[dims - 1](x, *case.geometry)

    def by_sorting(x):
        cells = unfold(x, window) if case.geometry else x.flatten(2)[:, :, None, None]
        return (cells.sort(descending=True).values * weights).sum(-1).to(x.dtype)

    upstream = torch.randn_like(function(x))

    def training(pool, *parameters):
        return lambda: torch.autograd.grad(pool(x), (x, *parameters), upstream)

    baseline = max_pool if case.geometry else by_sorting
    steps = {
        "baseline": training(max_pool) if case.geometry else training(by_sorting, weights),
        "function": training(function, weights),
        "module": training(layer, layer.logits),
        "copy": functools.partial(torch.empty_like(x).copy_, x.detach()),
    }
    if case.geometry and not args.no_compile:
        torch.compiler.reset()
        steps["compiled"] = training(torch.compile(max_pool, dynamic=False))
    # Sorting takes a second or more on the larger inputs.
    if case.geometry and upstream.numel() * window.cells < 4e6:
        steps["sort"] = training(by_sorting, weights)
    timings = time_interleaved(steps, args.device, args.seconds)
    with torch.no_grad():
        inference = {"baseline inference": lambda: baseline(x), "inference": lambda: layer(x)}
        timings |= time_interleaved(inference, args.device, args.seconds / 4)
    row = {key: timing._asdict() for key, timing in timings.items()}
    # A step must read x twice, write its gradient, write the output and read that one's gradient.
    row["floor"] = timings["copy"].median * (3 + 2 * upstream.numel() / x.numel()) / 2
    row["memory"] = peak_bytes(steps["module"], x.device) / peak_bytes(steps["baseline"], x.device)
    return row


def peak_bytes(step, device):
    """The most memory that a step holds beyond what it found."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))


def speed_up(row, ours="module", theirs="baseline"):
    return row[theirs]["median"] / row[ours]["median"]


def print_case(case, channels, row):
    def shown(key):
        return f"{row[key]['median']:.3g}" if key in row else ""

    print_row(
        case.name, "x".join(map(str, case.shape)), channels,
        *map(shown, ("baseline", "compiled", "sort")), f"{row['floor']:.2g}",
        shown("function"), shown("module"), f"**{speed_up(row):.2f}**",
        f"{speed_up(row, 'inference', 'baseline inference'):.2f}", f"{row['memory']:.2f}",
    )  # fmt: skip


def compare_models(args):
    print()
    print_header("model", "batch", "channels", "ms", "ms with AWP", "parameters", "MFLOP per image")
    for name, batch in MODEL_BATCHES.items():
        original = torchvision.models.get_model(name).to(args.device)
        swapped = copy.deepcopy(original)
        images = torch.randn(batch, 3, 224, 224, device=args.device)
        rankpool.swap_pooling(swapped, "awp", example_input=images[:2])
        models = original, swapped
        parameters = [sum(p.numel() for p in model.parameters()) for model in models]
        operations = [count_operations(model, images[:2]) / 2e6 for model in models]
        for channels, is_last in FORMATS.items():
            memory_format = torch.channels_last if is_last else torch.contiguous_format
            x = images.contiguous(memory_format=memory_format)
            steps = {
                index: functools.partial(train_step, model.to(memory_format=memory_format), x)
                for index, model in enumerate(models)
            }
            before, after = time_interleaved(steps, args.device, args.seconds).values()
            print_row(
                name, batch, channels, f"{before.median:.0f}", f"{after.median:.0f}",
                f"{parameters[0]:,} + {parameters[1] - parameters[0]}",
                f"{operations[0]:,.0f} + {operations[1] / operations[0] - 1:.2%}",
            )  # fmt: skip


def train_step(model, images):
    model.zero_grad()
    model(images).square().mean().backward()


def count_operations(model, images):
    """A forward pass's multiplications and additions, and in its pools also the comparisons."""
    in_pools = []

    def count(module, inputs, output):
        if isinstance(module, nn.MaxPool2d):
            in_pools.append(output.numel() * (module.kernel_size**2 - 1))
        elif isinstance(module, nn.AdaptiveAvgPool2d):
            in_pools.append(inputs[0].numel())
        elif isinstance(module, rankpool.AWPool2d | rankpool.GlobalAWPool2d):
            cells = module.logits.shape[-1]
            in_pools.append(output.numel() * (count_comparisons(cells) + 2 * cells - 1))

    hook = nn.modules.module.register_module_forward_hook(count)
    with hook, FlopCounterMode(display=False) as counter:
        model(images)
    return counter.get_total_flops() + sum(in_pools)


def count_comparisons(cells):
    pairs = []
    sorting.sort(range(cells), lambda *pair: pairs.append(pair) or pair)
    return len(pairs)


def draw(rows, machine, path):
    names = [c.name for cases in CASES.values() for c in cases if f"{c.name}/first" in rows]
    figure = Figure(figsize=(8, 1.6 + 0.27 * len(names)), layout="constrained")
    axes = figure.subplots()
    for channels, style in zip(FORMATS, ("oC0", "sC1"), strict=True):
        ratios = [speed_up(rows[f"{name}/{channels}"]) for name in names]
        axes.plot(ratios, names, style, label=f"channels {channels}")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    ticks = 0.25, 0.5, 1, 2, 4, 8, 16
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.set_xlabel("speed-up over max pooling (global: over torch.sort)")
    axes.set_title(f"The AWP layer, forward + backward\n{machine}")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def print_header(*names):
    print_row(*names)
    print_row(*["---"] * len(names))


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
