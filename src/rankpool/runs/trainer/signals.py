"""Ending a distributed run on SIGTERM."""

import signal
import threading
from types import FrameType

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException


class StopAtOnce(Callback):
    """Takes SIGTERM over from Lightning, whose handler is a collective call.

    The signal reaches each rank at another point, so that call can meet a peer's all-reduce and
    abort both. Stopping anywhere is safe, because every file is replaced whole or not at all.
    Lightning puts the earlier handler back when it ends.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        def stop(number: int, frame: FrameType | None) -> None:
            signal.signal(number, signal.SIG_IGN)  # a second one must not cut the clean-up short
            if trainer.strategy.launcher is not None:
                trainer.strategy.launcher.kill(number)
            raise SIGTERMException

        if trainer.world_size > 1 and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, stop)

    on_validation_start = on_test_start = on_train_start
