"""Steps write over temporaries, and over nothing else."""

import pytest
import torch
from support.programs import Function, captured
from torch import nn
from torch.testing import assert_close

from paceline import Program
from paceline.program.runtime.memory_reuse import with_memory_reuse


def test_memory_is_reused_only_where_nothing_else_sees_it():
    def fn(self, x):
        shared = self.layer(x)
        return (shared.relu() + x).tanh() * shared.t().exp().t(), (x[:, :1] * 2 + x) / 3, x.exp() * 1j

    module, x = Function(fn, layer=nn.Linear(4, 4)), torch.randn(3, 4)
    program = Program.capture(module, x)
    reused = [step.name for step in with_memory_reuse(program.captured_ir.block).steps if "_." in step.op]
    assert reused == ["add", "tanh", "mul", "div"]
    for mode in (torch.enable_grad(), torch.no_grad(), torch.autocast("cpu")):
        with mode:
            assert_close(program(x), module(x), rtol=0, atol=0)
    with torch.no_grad():
        assert_close(program(x, fetch=["relu", "add"])["relu"], module.layer(x).relu())


@pytest.mark.parametrize(("dims", "reuses"), [((), False), ((0,), False), (((0, 1),), False), ((-1,), True)])
def test_memory_is_not_reused_after_a_squeeze_that_may_drop_the_batch(dims, reuses):
    def fn(x):
        return x.squeeze(*dims).sin() + (x if dims == (0,) else x[:, 0])

    program, x = captured(fn, torch.randn(4, 1)), torch.randn(1, 1)
    assert_close(program(x), fn(x))
    assert (with_memory_reuse(program.captured_ir.block) != program.captured_ir.block) == reuses
