"""A CUDA graph's hazards on the CPU: operators are replayed on the same memory, with no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rankpool.tasks.replay import Replay, graph

WAITS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in WAITS:
            raise RuntimeError("called a synchronizing CUDA operation\nand more")
        result = operator(*args, **kwargs or {})
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
        if not is_view and operator.namespace != "profiler":
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def replay(self):
        for operator, args, kwargs, result in self.calls:
            fresh = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def imitate_graphs(monkeypatch):
    """Returns the recordings, to which each capture adds one."""
    recordings = []

    def record(work, device):
        work()
        with Recording() as recording:
            work()
        recordings.append(recording)
        return recording.replay

    monkeypatch.setattr(graph, "record", record)
    monkeypatch.setattr(Replay, "devices", ("cpu",))
    return recordings
