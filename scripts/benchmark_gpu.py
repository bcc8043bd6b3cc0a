"""Time the layer on a GPU beside torch's pooling, with device time and eager time apart.

python scripts/benchmark_gpu.py                  # every case, then ResNet-50
python scripts/benchmark_gpu.py stem resnet50    # those whose names hold these words
"""

import argparse
import copy
import itertools

import torch
import torch.nn.functional as F
import torchvision
from benchmark_layer import FORMATS, LAYERS, MAX_POOLS, print_header, print_row
from timing import describe_machine, time_interleaved

import rankpool
from rankpool.ops.geometry import dense
from rankpool.tasks.replay import graph

# Shape, then kernel size, stride and padding; no geometry means global pooling.
CASES = {
    "2x2, VGG": ((128, 64, 224, 224), (2, 2, 0)),
    "2x2, middle": ((256, 128, 56, 56), (2, 2, 0)),
    "2x2, small": ((128, 32, 28, 28), (2, 2, 0)),
    "3x3 stride 2, stem": ((256, 64, 112, 112), (3, 2, 1)),
    "3x3 stride 2, AlexNet": ((256, 96, 55, 55), (3, 2, 0)),
    "3x3 stride 1": ((256, 192, 28, 28), (3, 1, 1)),
    "5x5 stride 1": ((64, 512, 20, 20), (5, 1, 2)),
    "2x2x2": ((16, 64, 16, 112, 112), (2, 2, 0)),
    "global 7x7": ((256, 2048, 7, 7), ()),
    "global 14x14": ((256, 768, 14, 14), ()),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--batch", type=int, help="in place of each case's own")
    args = parser.parse_args()
    print(f"{describe_machine(args.device)}. Median milliseconds for forward + backward.\n")
    print_header(
        "case", "type", "channels", "torch, device", "AWP, device", "speed-up",
        "torch, eager", "AWP, eager", "speed-up",
    )  # fmt: skip
    for name, dtype, channels in itertools.product(CASES, ("float32", "bfloat16"), FORMATS):
        if any(word in name for word in args.words):
            steps = layer_steps(*CASES[name], getattr(torch, dtype), FORMATS[channels], args)
            print_row(name, dtype, channels, *compared(steps, args.device))
    if any(word in "resnet50" for word in args.words):
        for name, only in {"both pools": None, "the stem's pool": "maxpool"}.items():
            steps = resnet_steps(only, args)
            print_row(
                f"ResNet-50 step, {name}", "bf16-mixed", "last", *compared(steps, args.device)
            )


def compared(steps, device):
    """Device time is that of a CUDA graph of the step, which leaves the host out."""
    graphs = [graph.record(step, device) if device.type == "cuda" else step for step in steps]
    times = [t.median for t in time_interleaved(dict(enumerate(graphs + steps)), device).values()]
    for theirs, ours in (times[:2], times[2:]):
        yield from (f"{theirs:.3g}", f"{ours:.3g}", f"**{theirs / ours:.3f}**")


def layer_steps(shape, geometry, dtype, channels_last, args):
    dims, shape = len(shape) - 2, (args.batch or shape[0], *shape[1:])
    x = torch.randn(shape, device=args.device).relu().to(dtype)
    x = dense(x, channels_last).requires_grad_()
    layer = LAYERS[dims - 1](*geometry) if geometry else rankpool.GlobalAWPool2d(shape[2:])
    with torch.no_grad():
        upstream = torch.randn_like(layer.to(args.device)(x))

    def torchs():
        y = MAX_POOLS[dims - 1](x, *geometry) if geometry else F.adaptive_avg_pool2d(x, 1)
        torch.autograd.grad(y, x, upstream)

    return [torchs, lambda: torch.autograd.grad(layer(x), (x, layer.logits), upstream)]


def resnet_steps(only, args):
    original = torchvision.models.resnet50().to(args.device, memory_format=torch.channels_last)
    images = dense(torch.randn(args.batch or 64, 3, 224, 224, device=args.device), True)
    labels = torch.arange(len(images), device=args.device) % 1000
    swapped = copy.deepcopy(original)
    rankpool.swap_pooling(swapped, "awp", only=only, example_input=images[:2])

    def training(model):
        optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, fused=True)

        def step():
            optimizer.zero_grad()
            with torch.autocast(args.device.type, torch.bfloat16, cache_enabled=False):
                loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()

        return step

    return [training(original), training(swapped)]


if __name__ == "__main__":
    main()
