"""Checkpoint writes that never damage the file they replace."""

import io
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning_utilities.core.apply_func import apply_to_collection

from rankpool.files import write_bytes
from rankpool.tasks.checkpoints import read_checkpoint

REQUEUE_FILES = "hpc_ckpt_*"


class SafeCheckpointIO(TorchCheckpointIO):
    """With any `storage_options`, it writes in the background, so that training goes on."""

    _pending: Future[None] | None = None

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        if Path(path).match(REQUEUE_FILES):  # a requeued run goes on from last.ckpt
            return
        # Copied here: training goes on changing the originals, and a CUDA call from another
        # thread would break a graph capture. On the CPU, they also load on any machine.
        content = io.BytesIO()
        torch.save(apply_to_collection(checkpoint, torch.Tensor, torch.Tensor.cpu), content)
        self.wait()
        writer = ThreadPoolExecutor(1)
        self._pending = writer.submit(write_bytes, Path(path), content.getbuffer())
        writer.shutdown(wait=False)
        if not storage_options:
            self.wait()

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(path)

    def wait(self) -> None:
        """Return once the latest write has ended, and raise its error if it had one."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    teardown = wait
