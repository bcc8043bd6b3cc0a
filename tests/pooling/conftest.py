import sys

import pytest

from rankpool.pooling import registry


@pytest.fixture
def scratch_registry(monkeypatch):
    """Lets a test register names and import plugins, and forgets them afterwards."""
    monkeypatch.setattr(registry, "_methods", dict(registry._methods))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if "plugin_under_test" in name]:
        del sys.modules[name]
