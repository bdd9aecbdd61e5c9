"""What a kernel can learn about the autograd node that called it. test_placement.py has the fall-back."""

import sys

import pytest
import torch
import torch.nn.functional as F

from paceline._torch.operators.running_node import accumulated_weight, is_engine_frame
from paceline.kernels.overrides import replaced


def weights_seen(operator, run):
    """The `accumulated_weight` within each call of an operator."""
    seen = []

    def spy(original, first, *arguments):
        seen.append(accumulated_weight(first.shape[1] if operator == "mm" else None))
        return original(first, *arguments)

    with replaced({operator: spy}):
        run()
    return seen


@pytest.mark.parametrize(
    ("operator", "layer", "shape", "calls"),
    [
        ("mm", lambda x, w: F.linear(x, w), (3, 4), 2),
        ("mm", lambda x, w: F.linear(x, w, torch.ones(3)), (3, 4), 2),
        ("mm", lambda x, w: x @ w, (4, 3), 2),
        ("convolution_backward", lambda x, w: F.conv1d(x, w), (3, 5, 2), 1),
        ("embedding_dense_backward", lambda x, w: F.embedding(x.long(), w), (3, 4), 1),
    ],
)
def test_only_the_call_for_the_weights_gradient_finds_the_weight(operator, layer, shape, calls):
    x = torch.ones(5, 4, requires_grad=True)
    weight = torch.ones(shape, requires_grad=True)
    seen = weights_seen(operator, layer(x, weight).sum().backward)
    assert len(seen) == calls
    assert [id(each) for each in seen if each is not None] == [id(weight)]


def test_a_gradient_that_someone_else_gets_has_no_weight():
    x = torch.ones(5, 4)
    weight = torch.ones(4, 3, requires_grad=True)
    assert weights_seen("mm", lambda: x @ weight) == [None]
    loss = (x @ weight).sum()
    assert weights_seen("mm", lambda: torch.autograd.grad(loss, weight, retain_graph=True)) == [None]
    with weight.register_hook(lambda _: None):
        assert weights_seen("mm", loss.backward) == [None]


def test_the_engines_frame_is_the_caller_of_what_it_runs():
    x = torch.ones(1, requires_grad=True)
    found = []
    x.register_hook(lambda _: found.extend(map(is_engine_frame, (sys._getframe(0), sys._getframe(1)))))
    x.sum().backward()
    assert found == [False, True]
