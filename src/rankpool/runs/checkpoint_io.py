"""Checkpoint writes that never damage the file they replace."""

import io
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning_utilities.core.apply_func import apply_to_collection

from rankpool.files import replacing


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes in a background thread, in order, so that training does not wait for the disk."""

    def __init__(self) -> None:
        super().__init__()
        self._writer: ThreadPoolExecutor | None = None
        self._pending: Future[None] | None = None

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        # Copied here: training goes on changing the originals, and a CUDA call from another
        # thread would break a graph capture. On the CPU, they also load on any machine.
        on_cpu = apply_to_collection(checkpoint, torch.Tensor, lambda tensor: tensor.cpu())
        content = io.BytesIO()
        torch.save(on_cpu, content)
        self.wait()
        self._writer = self._writer or ThreadPoolExecutor(1)
        self._pending = self._writer.submit(_write, Path(path), content)

    def wait(self) -> None:
        """Return once the latest write has ended, and raise its error if it had one."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def teardown(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.shutdown()
        self.wait()


def _write(path: Path, content: io.BytesIO) -> None:
    with replacing(path) as file:
        file.write(content.getbuffer())
