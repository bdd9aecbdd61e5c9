import pytest

from paceline.program.runtime import plans


@pytest.fixture
def always_threads(monkeypatch):
    """Even the smallest branches get threads."""
    monkeypatch.setattr(plans, "is_worth_threads", lambda *_: True)
