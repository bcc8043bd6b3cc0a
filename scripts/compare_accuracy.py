"""Check that the fast path learns as well as the stock template, with max pooling on both sides.

    python scripts/compare_accuracy.py [--seeds 5] [flags of rankpool fit, for classification]

Each seed starts both sides from the same weights, and compares their last validation accuracy.
"""

import argparse
import csv
import tempfile
from pathlib import Path
from statistics import mean, stdev

import torch
from scipy import stats
from stock_template import train

from rankpool.runs.experiment import Experiment
from rankpool.runs.fit import fit
from rankpool.runs.quiet import quiet


def stock_accuracy(flags: list[str]) -> float:
    with quiet():
        experiment = Experiment(flags)
        experiment.prepare()
        train(experiment, workers=0)
    network, batches = experiment.model.network.eval(), experiment.datamodule.loader("val")
    with torch.no_grad():
        hits = torch.cat([network(batch.images).argmax(1) == batch.labels for batch in batches])
    return hits.double().mean().item()


def fast_accuracy(flags: list[str]) -> float:
    silent = ["--trainer.logger=false", "--trainer.enable_progress_bar=false"]
    with tempfile.TemporaryDirectory() as folder:
        fit([*flags, *silent, "--trainer.limit_test_batches=0", f"--run_dir={folder}"])
        *_, last = csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines())
    return float(last["val/acc"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--seeds", type=int, default=5)
    known, flags = parser.parse_known_args()
    # The stock template has neither a second phase nor a schedule.
    flags += ["--model.pool=max", "--finetune.start_epoch=null", "--lr_scheduler=null"]
    runs = [[*flags, f"--seed_everything={seed}"] for seed in range(known.seeds)]
    stock, fast = ([100 * side(run) for run in runs] for side in (stock_accuracy, fast_accuracy))
    for name, scores in {"stock": stock, "rankpool fit": fast}.items():
        print(f"{name}: {mean(scores):.2f} ± {stdev(scores):.2f}%")
    low, high = stats.ttest_rel(fast, stock).confidence_interval()
    print(f"difference: {mean(fast) - mean(stock):+.2f} points, 95% [{low:+.2f}, {high:+.2f}]")


if __name__ == "__main__":
    main()
