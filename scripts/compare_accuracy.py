"""Check that the fast path learns as well as the stock template, with max pooling on both sides.

    python scripts/compare_accuracy.py [--seeds 5] [flags of rankpool fit, for classification]

Each seed starts both sides from the same weights, and compares their last validation accuracy.
"""

import argparse
import logging
import tempfile
from statistics import mean, stdev
from typing import Any

import torch
from stock_template import train

import rankpool
from rankpool.config.resolve import resolve
from rankpool.config.settings import read_flags
from rankpool.runs.fit import Training
from rankpool.studies.statistics import compare


def stock_accuracy(config: Any, settings: dict[str, Any]) -> float:
    train(run := Training(resolve(config, settings)), workers=0)
    network, batches = run.task.network.eval(), run.data.loader("val")
    with torch.no_grad():
        hits = torch.cat([network(images).argmax(1) == labels for images, labels in batches])
    return hits.double().mean().item()


def fast_accuracy(config: Any, settings: dict[str, Any]) -> float:
    silent = {"logger": False, "enable_progress_bar": False, "limit_test_batches": 0}
    with tempfile.TemporaryDirectory() as folder:
        run = rankpool.fit(config, settings | {"trainer": silent}, run_dir=folder)
        return run.metrics["val/acc"].iloc[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--seeds", type=int, default=5)
    known, flags = parser.parse_known_args()
    # The stock template has neither a second phase nor a schedule.
    flags += ["--model.pool=max", "--finetune.start_epoch=null", "--lr_scheduler=null"]
    settings, _ = read_flags(flags)
    config, seeds = settings.pop("config", None), range(known.seeds)
    logging.disable(logging.INFO)
    stock, fast = (
        {seed: 100 * side(config, settings | {"seed_everything": seed}) for seed in seeds}
        for side in (stock_accuracy, fast_accuracy)
    )
    for name, scores in {"stock": stock, "rankpool fit": fast}.items():
        print(f"{name}: {mean(scores.values()):.2f} ± {stdev(scores.values()):.2f}%")
    test = compare({"fast": (fast, stock)})["fast"]
    print(f"difference: {test.diff:+.2f} points, 95% [{test.low:+.2f}, {test.high:+.2f}]")


if __name__ == "__main__":
    main()
