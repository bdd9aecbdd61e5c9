"""A program takes only the sizes at which it gives the module's result."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.programs import Function, captured
from torch import nn
from torch.testing import assert_close

from paceline import Program


def test_a_branch_on_a_size_is_never_taken_wrongly():
    program = captured(lambda x: x + 1 if x.shape[0] % 5 and x.shape[0] < 12 else x, torch.zeros(3))
    assert program(torch.zeros(11)).sum() == 11
    for rows, condition in [(10, r"\(batch % 5\) != 0"), (13, "batch < 12")]:
        with pytest.raises(ValueError, match=condition):
            program(torch.zeros(rows))


@pytest.mark.parametrize(
    ("fn", "free_dims", "shapes"),
    [
        (torch.sin, (0,), [(1, 4), (5, 4)]),
        (torch.sin, (), [(1, 4)]),
        (torch.sin, (1,), [(1, 4), (1, 7)]),
        (lambda x: x.view(4) * 2, (0,), [(1, 4)]),
        (lambda x: x + 1 if x.shape[0] % 2 else x, (0,), [(1, 4)]),
    ],
)
def test_a_program_captured_on_one_row_takes_its_own_example(fn, free_dims, shapes):
    program = Program.capture(Function(lambda _, x: fn(x)), torch.randn(shapes[0]), free_dims=free_dims)
    for x in map(torch.randn, shapes):
        assert_close(program(x), fn(x))


def test_a_branch_on_a_batch_of_one_is_never_silently_the_other():
    class Branching(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def forward(self, x):
            return x * self.factor if x.shape[0] == 1 else x + x

    row, rows = torch.ones(1, 3), torch.ones(4, 3)
    assert torch.equal(Program.capture(Branching(2), rows)(row), 2 * row)
    assert torch.equal(Program.capture(Branching(3), row)(row), 3 * row)
    program = Program.capture(Branching(3), rows)
    assert torch.equal(program(rows[:2]), 2 * rows[:2])
    with pytest.raises(ValueError, match="holds only while"):
        program(row)


SMALL = list(itertools.product(range(3), repeat=2))


@pytest.mark.parametrize(
    ("fn", "accepted"),
    [
        (lambda x: x * 3 if x.shape[1] == 1 else x, {(0, 0), (0, 2), (1, 0), (1, 2), (2, 0), (2, 2)}),
        (lambda x: x * 3 if x.shape == (1, 1) else x, set(SMALL) - {(1, 1)}),
        (lambda x: x.cumsum(1) if x.shape[1] > 1 else x, {(1, 1), (1, 2), (2, 1), (2, 2)}),
        (lambda x: x.mean() if x.numel() else x.sum(), {(1, 1), (1, 2), (2, 1), (2, 2)}),
        (lambda x: x.mean(1) if x.shape[1] > 0 else x.sum(1), {(1, 1), (1, 2), (2, 1), (2, 2)}),
        (lambda x: x * 3 if len(x) == 1 else x * 2, {(0, 0), (0, 1), (0, 2), (2, 0), (2, 1), (2, 2)}),
        (lambda x: x.mean(0) if len(x) else x.sum(0), {(1, 1), (1, 2), (2, 1), (2, 2)}),
        (lambda x: x.softmax(1).view(x.shape), set(SMALL)),
    ],
)
def test_sizes_of_zero_and_one_give_the_modules_result_or_are_refused(fn, accepted):
    program = Program.capture(Function(lambda _, x: fn(x)), torch.zeros(4, 5), free_dims=(0, 1))
    for shape in SMALL:
        x = torch.randn(shape)
        if shape in accepted:
            assert_close(program(x), fn(x))
        else:
            with pytest.raises(ValueError, match="holds only while"):
                program(x)


def test_a_capture_in_another_thread_does_not_spoil_the_trial_of_a_batch_of_one():
    other_is_tracing, trial_is_over = threading.Event(), threading.Event()
    main = threading.current_thread()
    others = []

    def forward(self, x):
        if threading.current_thread() is not main:
            other_is_tracing.set()
            trial_is_over.wait(60)
        elif type(x) is torch.Tensor and not others:  # The trial, on real tensors.
            others.append(pool.submit(Program.capture, module, rows))
            other_is_tracing.wait(1)
        return x * self.scale if x.shape[0] == 1 else self.scale * x

    module = Function(forward, scale=torch.full((3,), 2.0))
    rows = torch.ones(4, 3)
    with ThreadPoolExecutor(1) as pool:
        try:
            program = Program.capture(module, rows)
        finally:
            trial_is_over.set()
    for each in (program, others[0].result()):
        assert_close(each(rows[:1]), 2 * rows[:1])
