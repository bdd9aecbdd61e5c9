"""The private controls of `torch.compile` that the training benchmark uses."""

import pytest
import torch

from paceline._torch import compilation
from paceline.errors import PacelineError


@pytest.mark.parametrize(("is_marked", "graphs"), [(False, 2), (True, 1)])
def test_graphs_are_counted_and_a_marked_dimension_needs_only_one(is_marked, graphs):
    torch.compiler.reset()
    double = torch.compile(lambda x: x * 2, backend="eager")
    before = compilation.compiled_graphs()
    for length in (5, 9):
        x = torch.ones(3, length)
        if is_marked:
            compilation.mark_dynamic(x, 1)
        double(x)
    assert compilation.compiled_graphs() == before + graphs


def test_ddp_graphs_are_split_unless_kept_whole():
    from torch._dynamo import config, utils

    with config.patch(optimize_ddp=config.optimize_ddp):
        assert utils.get_optimize_ddp_mode() == "ddp_optimizer"
        compilation.keep_ddp_graphs_whole()
        assert utils.get_optimize_ddp_mode() == "no_optimization"


def test_without_them_the_compiled_candidate_says_why_it_cannot_run(monkeypatch):
    monkeypatch.setitem(vars(compilation.COMPILER_CONTROLS), "problem", "a name is gone")
    with pytest.raises(PacelineError, match=r"Timing torch\.compile cannot run: a name is gone"):
        compilation.compiled_graphs()
