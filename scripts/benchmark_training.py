"""Time `rankpool fit` with AWP and its defaults beside a stock Lightning template.

    python scripts/benchmark_training.py [--root data] [--rounds 3] [EXPERIMENT ...]

Each side runs in a process of its own, in turns, for three short epochs of which the first is
warm-up. The stock side tries several DataLoader worker counts and keeps its fastest.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch

# Steps in an epoch, on a CPU and on a GPU: a few seconds of the stock template.
STEPS = {
    "fashion_mnist_small": (150, 400),
    "cifar10_finetune": (150, 350),
    "fashion_mnist": (40, 400),
    "cifar10_resnet18": (3, 350),
    "omniglot": (8, 300),
}


def run(*command: str) -> str:
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def time_stock(flags: list[str], workers: list[int]) -> dict[int, float]:
    script = str(Path(__file__).with_name("stock_template.py"))
    output = run(script, *flags, "--workers", *map(str, workers))
    return {int(count): median(seconds[1:]) for count, seconds in json.loads(output).items()}


def time_rankpool(flags: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        run("-m", "rankpool", "fit", *flags, f"--run_dir={folder}")
        result = json.loads(Path(folder, "result.json").read_text())
    return median(result["time"]["epoch_seconds"][1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("experiments", nargs="*", default=list(STEPS))
    parser.add_argument("--root", default="data")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ["WANDB_MODE"] = "offline"
    gpu, cores = torch.cuda.is_available(), os.cpu_count() or 1
    print(f"{torch.cuda.get_device_name() if gpu else 'CPU'}, {cores} cores, {torch.__version__}\n")
    print("| experiment | stock, ms a step | workers | rankpool, ms a step | ratio (range) |")
    print("| --- | --- | --- | --- | --- |")
    for name in args.experiments:
        steps = STEPS[name][gpu]
        flags = [
            *(f"--config={name}", f"--data.root={args.root}", "--trainer.max_epochs=3"),
            f"--trainer.limit_train_batches={steps}",
            *("--trainer.limit_val_batches=0", "--trainer.limit_test_batches=0"),
            "--finetune.start_epoch=null",  # AWP from the first step
            *([f"--data.train_batches={steps}"] if name == "omniglot" else []),
        ]
        workers = [count for count in (0, 1, 2, 4, 8, 16) if count <= cores]
        stock, ours = [], []
        for _ in range(args.rounds):
            times = time_stock(flags, workers)
            workers = [min(times, key=times.__getitem__)]
            stock.append(times[workers[0]])
            ours.append(time_rankpool(flags))
        ratios = [theirs / own for theirs, own in zip(stock, ours, strict=True)]
        stock_ms, our_ms = (1000 * median(times) / steps for times in (stock, ours))
        spread = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"| `{name}` | {stock_ms:.1f} | {workers[0]} | {our_ms:.1f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
