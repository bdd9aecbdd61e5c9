import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from paceline._torch.operators.running_node import RUNNING_NODE
from paceline.kernels.fast import routes
from paceline.kernels.fast.placement import gradients_into
from paceline.kernels.overrides import replaced


@pytest.fixture(autouse=True)
def kernels(_every_kernel_wins):
    torch.manual_seed(0)
    with replaced(routes.chosen()):
        yield


def leaf(*shape):
    return (torch.randn(shape) / 10).requires_grad_()


def lies_in_slot(run, weight, *others):
    """Whether the gradient lies in its slot. Nothing else may: `run` returns the tensors that it keeps."""

    def results():
        for tensor in (weight, *others):
            tensor.grad = None
        return [*run(), *(tensor.grad for tensor in (weight, *others))]

    expected = results()
    slot = torch.full_like(weight, torch.nan)
    with gradients_into({id(weight): slot}):
        actual = results()
    is_in_slot = weight.grad is not None and weight.grad.data_ptr() == slot.data_ptr()
    if not is_in_slot:
        slot.fill_(torch.nan)
    torch.testing.assert_close(actual, expected)
    return is_in_slot


def backward(function, **options):
    def run():
        function().sin().sum().backward(**options)
        return []

    return run


@pytest.mark.parametrize("input_needs_gradient", [False, True])
@pytest.mark.parametrize(
    "layer",
    [F.linear, torch.mm, lambda x, w: F.linear(x, w, torch.ones(128)), lambda x, w: torch.addmm(x, x, w)],
)
def test_gradients_of_products_are_written_to_their_slots(layer, input_needs_gradient):
    x, w = leaf(100, 128).requires_grad_(input_needs_gradient), leaf(128, 128)
    assert lies_in_slot(backward(lambda: layer(x, w)), w, x)


@pytest.mark.parametrize("side", [1, 3])
def test_gradients_of_convolutions_are_written_to_their_slots(side):
    x, w = leaf(8, 64, 16, 16), leaf(64, 64, side, side)
    assert lies_in_slot(backward(lambda: F.conv2d(x, w)), w, x)


@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"scale_grad_by_freq": True}])
def test_gradients_of_embeddings_are_written_to_their_slots(options):
    ids, w = torch.randint(20, (5, 30)), leaf(20, 8)
    assert lies_in_slot(backward(lambda: F.embedding(ids, w, **options)), w) != (
        "scale_grad_by_freq" in options
    )


@pytest.mark.parametrize("rows", [100, 128])
@pytest.mark.parametrize(
    "model",
    [
        F.linear,
        torch.mm,
        lambda x, w: F.linear(F.linear(x, w), w),
        lambda x, w: F.linear(F.embedding(torch.arange(len(x)), w) + x, w),
        lambda x, w: x @ (w @ w.t()),
        lambda x, w: w @ x.t(),
        lambda x, w: torch.addmm(x, x, w, alpha=2),
        lambda x, w: x @ w + w.sum(),
        lambda x, w: checkpoint(lambda x: F.linear(F.linear(x, w), w), x, use_reentrant=False),
        lambda x, w: checkpoint(
            F.linear, checkpoint(F.linear, x, w, use_reentrant=True), w, use_reentrant=True
        ),
        lambda x, w: torch.autograd.grad(F.linear(x, w).sin().sum(), w, create_graph=True)[0],
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_gradients_are_right_wherever_they_lie(model, rows, transposed):
    x, w = leaf(rows, 128), leaf(128, 128)
    if transposed:
        w = w.detach().t().requires_grad_()
    lies_in_slot(backward(lambda: model(x, w)), w, x)


@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}])
@pytest.mark.parametrize("uses", [1, 2])
def test_a_tied_embedding_adds_its_rows_to_the_slot(options, uses):
    ids, w = torch.randint(128, (100,)), leaf(128, 128)

    def tied():
        return F.linear(sum(F.embedding(ids.roll(use), w, **options) for use in range(uses)), w)

    assert lies_in_slot(backward(tied), w)
    assert lies_in_slot(lambda: backward(tied)() + backward(tied)(), w)


def test_an_embedding_of_the_transposed_weight():
    ids, w = torch.randint(128, (100,)), leaf(128, 128)
    once = backward(lambda: F.linear(F.embedding(ids, w.t()), w))
    lies_in_slot(once, w)
    lies_in_slot(lambda: once() + once(), w)


def test_a_tied_embedding_in_a_nested_backward_pass():
    ids, x, w = torch.randint(128, (100,)), leaf(100, 128), leaf(128, 128)

    def tied():
        return F.linear(checkpoint(lambda x: F.embedding(ids, w) * x, x, use_reentrant=True), w)

    lies_in_slot(backward(tied), w, x)


def test_half_width_gradients_are_written_to_their_slots():
    x, w = leaf(100, 128).bfloat16().detach(), leaf(128, 128).bfloat16().detach().requires_grad_()
    assert lies_in_slot(backward(lambda: F.linear(x, w)), w)


def test_without_the_private_api_gradients_are_right_and_no_slot_is_claimed(monkeypatch):
    monkeypatch.setitem(vars(RUNNING_NODE), "is_available", False)
    monkeypatch.delattr(torch._C, "_current_autograd_node")
    ids, w = torch.randint(128, (100,)), leaf(128, 128)
    assert not lies_in_slot(backward(lambda: F.linear(F.embedding(ids, w), w)), w)
    with gradients_into({id(w): w}) as unclaimed:
        assert list(unclaimed) == [id(w)]


def test_a_second_backward_adds_to_the_first():
    x, w = leaf(100, 128), leaf(128, 128)
    once = backward(lambda: F.linear(x, w))
    assert lies_in_slot(lambda: once() + once(), w, x)
    before = w.grad.clone()
    with gradients_into({id(w): w.grad.detach()}):
        once()
    torch.testing.assert_close(w.grad, 1.5 * before)


def test_what_the_user_keeps_never_lies_in_a_slot():
    x, w = leaf(100, 128), leaf(128, 128)
    assert not lies_in_slot(lambda: torch.autograd.grad(F.linear(x, w).sum(), w), w)
    assert not lies_in_slot(lambda: torch.autograd.grad((x @ (t := w.t())).sum(), t), w)

    def with_hook_on_weight():
        kept = []
        with w.register_hook(kept.append):
            F.linear(x, w).sum().backward()
        return kept

    def with_product_in_hook():
        kept, y = [], F.linear(x, w)
        y.register_hook(lambda d_y: kept.append(d_y.t() @ x.cos()))
        y.sin().sum().backward()
        return kept

    assert not lies_in_slot(with_hook_on_weight, w)
    assert lies_in_slot(with_product_in_hook, w)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_a_differentiable_gradient_stays_out():
    x, w = leaf(100, 128), leaf(128, 128)
    assert not lies_in_slot(backward(lambda: F.linear(x, w), create_graph=True), w, x)
