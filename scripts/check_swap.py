"""Count the predictions that a pretrained timm model keeps after swap_pooling(model, "awp").

Downloads the model, and CIFAR-10 if it is not under --root.
"""

import argparse
import copy

import timm
import torch
import torch.nn.functional as F
from torchvision.transforms.v2.functional import normalize

from rankpool import swap_pooling
from rankpool.data.sources.cifar10 import CIFAR10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--root", default="data")
    parser.add_argument("--images", type=int, default=2000, help="the last so many test images")
    args = parser.parse_args()

    model = timm.create_model(args.model, pretrained=True).eval()
    model.to(memory_format=torch.channels_last)
    swapped = copy.deepcopy(model)
    print("Swapped:", ", ".join(swap_pooling(swapped, "awp")))

    config = model.pretrained_cfg
    pixels = torch.as_tensor(CIFAR10(root=args.root).load().test.pixels[-args.images :])
    kept = 0
    with torch.no_grad():
        for batch in pixels.split(20):
            x = F.interpolate(batch.movedim(-1, 1) / 255, config["input_size"][1:], mode="bicubic")
            x = normalize(x, config["mean"], config["std"])
            kept += int((model(x).argmax(1) == swapped(x).argmax(1)).sum())
    print(f"{kept} of {len(pixels)} predictions kept ({kept / len(pixels):.2%}).")


if __name__ == "__main__":
    main()
