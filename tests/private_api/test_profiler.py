import torch

from paceline._torch import profiler


def test_it_tells_when_the_profiler_runs(monkeypatch):
    assert not profiler.may_be_running()
    with torch.profiler.profile():
        assert profiler.may_be_running()
    assert not profiler.may_be_running()
    monkeypatch.setitem(vars(profiler.PROFILER_STATE), "is_available", False)
    assert profiler.may_be_running()
