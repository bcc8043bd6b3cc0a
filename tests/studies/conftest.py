import pytest


@pytest.fixture
def no_figures(monkeypatch):
    """Figures take most of a report's time, and test_report.py covers them."""
    monkeypatch.setattr("rankpool.studies.report.write_figures", lambda analysis, folder: {})
