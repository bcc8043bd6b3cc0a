"""Several runs in one pair of processes, for torchrun: starting processes is the slow part."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import torch
from torch import distributed, nn

from rankpool.commands.fit import fit
from rankpool.runs.trainer.sync_norm import CPUSyncBatchNorm
from tests.helpers import QUICK
from tests.miniatures import OMNIGLOT_FLAGS
from tests.probes import CODE, STOP, WATCH, Crash

TWO = ["--trainer.devices=2", "--trainer.accelerator=cpu", "--trainer.logger=false"]
DIGITS = [*QUICK, "--model.network_options.hidden=[8]", "--model.network_options.dropout=0.3"]
DIGITS += [
    "--data.mixup=0.4",
    "--data.cutmix=1",
    "--data.erase=0.5",
    "--data.transform=RandAugment",
]
DIGITS += ["--lr_scheduler=WarmupCosine", "--model.class_weights=balanced"]


def watched(folder, *flags):
    folder.mkdir(exist_ok=True)
    os.environ["WATCH_FOLDER"] = str(folder)
    fit([*flags, *TWO, WATCH, STOP, f"--run_dir={folder / 'run'}"])


def compare_batch_norm():
    """Two ranks with unequal parts of a batch must act as one process with all of it."""
    torch.manual_seed(0)
    x, upstream = torch.randn(5, 3, 4, 4, requires_grad=True), torch.randn(5, 3, 4, 4)
    own = slice(0, 2) if distributed.get_rank() == 0 else slice(2, 5)
    whole, shared = nn.BatchNorm2d(3), CPUSyncBatchNorm().apply(nn.BatchNorm2d(3))
    expected, actual = whole(x), shared(x[own])
    torch.testing.assert_close(actual, expected[own])
    torch.testing.assert_close(shared.state_dict(), whole.state_dict())
    (wanted,) = torch.autograd.grad(expected, x, upstream)
    (found,) = torch.autograd.grad(actual, x, upstream[own])
    torch.testing.assert_close(found[own], wanted[own])


def main(out, data_root):
    watched(out / "digits", *DIGITS)
    for epoch in (1, 2, 3):
        folder = out / f"stopped{epoch}"
        os.environ["STOP_AT"] = f"{epoch} crash"
        with suppress(Crash):
            watched(folder, *DIGITS)
        del os.environ["STOP_AT"]
        distributed.barrier()
        fit([*CODE, f"--resume={folder / 'run'}"])
    watched(out / "synced", *DIGITS, "--trainer.sync_batchnorm=true")
    compare_batch_norm()
    few_shot = ["--config=omniglot", f"--data.root={data_root}", *OMNIGLOT_FLAGS]
    watched(out / "omniglot", *few_shot, "--trainer.max_epochs=2", "--finetune.start_epoch=1")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
