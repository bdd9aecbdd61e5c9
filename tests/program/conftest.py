import pytest

from paceline.program.runtime import cost_model


@pytest.fixture
def always_threads(monkeypatch):
    """Even the smallest branches get threads."""
    monkeypatch.setattr(cost_model, "is_worth_threads", lambda *_: True)
