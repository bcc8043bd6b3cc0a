import os
import sys

import pytest
import torch
from hypothesis import settings

os.environ["WANDB_MODE"] = "offline"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # runs the CUDA kernels on the CPU

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("RANKPOOL_CACHE", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    """Miniature Fashion-MNIST, CIFAR-10 and Omniglot. Copy them before changing a file."""
    from tests.miniatures import write_all

    return write_all(tmp_path_factory.mktemp("data"))


@pytest.fixture
def scratch_registry(monkeypatch):
    """Lets a test register names and import plugins, and forgets them afterwards."""
    from rankpool.pooling import registry

    monkeypatch.setattr(registry, "_methods", dict(registry._methods))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if "plugin_under_test" in name]:
        del sys.modules[name]


@pytest.fixture(scope="session", autouse=True)
def no_run_pictures():
    """A picture is a third of a small run's time. Runs in processes of their own still draw it."""
    from rankpool import callbacks

    class WeightTrajectories(callbacks.WeightTrajectories):
        state_key = "WeightTrajectories"

        def plot(self, path):
            pass

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rankpool.runs.fit.WeightTrajectories", WeightTrajectories)
        yield
