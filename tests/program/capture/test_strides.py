"""A program takes inputs of any strides, although it was traced on contiguous ones."""

import pytest
import torch
from support.programs import captured
from torch.testing import assert_close


def test_strided_inputs_and_failing_steps():
    def fn(x, ids):
        return x.add_(1).contiguous().view(-1)[ids]

    program, x = captured(fn, torch.zeros(3, 2), torch.tensor([0, 1])), torch.arange(8.0).view(2, 4).t()
    assert program(x, torch.tensor([1])) == 5 and x[0, 0] == 1
    with pytest.raises(IndexError) as raised:
        program(x, torch.tensor([8]))
    assert "In the program's step index = index.Tensor(view, [" in raised.value.__notes__[0]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: (x.contiguous().add_(1), x.reshape(-1).mul_(2), x.flatten().neg_()),
        lambda x, y: (x.contiguous(), x.add_(1), y * 2),
        lambda x, y: x.contiguous().add_(1).view(len(x), -1),
    ],
)
def test_a_strided_input_is_changed_only_where_the_module_changes_it(fn):
    def outcome(run):
        x = torch.arange(10.0).view(2, 5).t()
        return run(x, x), x

    assert_close(outcome(captured(fn, torch.zeros(3, 2), torch.zeros(3, 2))), outcome(fn))


def test_contiguous_is_a_step_inside_a_branch_too():
    def fn(x):
        x.add_(1)
        return torch.cond(
            x.sum() > 0, lambda x: x.contiguous().view(-1) * 2, lambda x: x.reshape(-1) * 3, (x,)
        )

    program = captured(fn, torch.zeros(3, 2))
    assert_close(program(torch.arange(8.0).view(2, 4).t()), fn(torch.arange(8.0).view(2, 4).t()))
