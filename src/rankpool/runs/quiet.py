"""Silencing the notices that libraries print about things this program does on purpose."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# Importing learn2learn sends Lightning's tips to the last of these.
_LOGGERS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning.utilities.rank_zero")
_EXPECTED = (
    r"LightningCLI's args parameter",
    r".*is smaller than the logging interval",  # everything is logged once an epoch
    r"It is recommended to use `self\.log",  # the values are summed over devices already
    r"You called `self\.log\(.*but have no logger",
    r"Using `DistributedSampler` with the dataloaders",  # there is none
    r".*isinstance\(treespec, LeafSpec\)",  # Lightning's use of torch
)


@contextmanager
def quiet() -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in _LOGGERS]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        for pattern in _EXPECTED:
            warnings.filterwarnings("ignore", pattern)
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
