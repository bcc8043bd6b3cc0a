"""Ending a distributed run on SIGTERM."""

from types import FrameType

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException


def stop_at_once_on_sigterm(trainer: Trainer) -> None:
    """Replace Lightning's handler, which is a collective call.

    The signal reaches each rank at another point, so that call can meet a peer's all-reduce and
    abort both. Stopping anywhere is safe, because every file is replaced whole or not at all.
    """
    connector = trainer._signal_connector

    def stop(number: int, frame: FrameType | None) -> None:
        if connector.received_sigterm:  # a second signal must not cut the clean-up short
            return
        connector.received_sigterm = True
        if trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(number)
        raise SIGTERMException

    vars(connector)["_sigterm_notifier_fn"] = stop
