from functools import partial

import pytest
import torch
import torch.nn.functional as F

from paceline.kernels.fast import cpu
from paceline.kernels.fast.matmul import products, zero_rows
from paceline.kernels.overrides import replaced

SPECIAL = [torch.inf, -torch.inf, torch.nan]


@pytest.fixture(params=["ours", "PyTorch's"])
def multiplications(request, monkeypatch):
    """How many each product really makes, with our kernel or as on a CPU where PyTorch's is as fast."""
    counts = []

    def counting(multiply, out, a, b):
        counts.append(a.numel() * b.shape[1])
        return multiply(out, a, b)

    def multiply_nonzero(multiply, *tensors):
        return zero_rows.multiply_nonzero(partial(counting, multiply), *tensors)

    monkeypatch.setattr(products, "multiply_nonzero", multiply_nonzero)
    if request.param != "ours":
        monkeypatch.setattr(cpu, "gemm_dtypes", lambda: cpu.HALF_DTYPES)
    return counts


def padded(draw, rows, length, dtype=torch.float32):
    """A gradient of which most rows are zeros of either sign. Some of the others have one element."""
    gradient = draw.tensor(rows, length, rows=True, dtype=dtype).round_()
    gradient[torch.rand(rows) < 0.7] *= 0
    gradient[draw.randrange(rows)] = F.one_hot(torch.tensor(length - 1))
    return gradient


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_all_three_products_are_exact_and_do_less(draw, check, multiplications, dtype):
    for _ in range(8):
        rows, inputs, outputs = draw.randint(150, 300), draw.randint(250, 400), draw.randint(250, 400)
        d_y = padded(draw, rows, outputs, dtype)
        x = draw.tensor(rows, inputs, rows=True, dtype=dtype).round_()
        w = draw.tensor(outputs, inputs, dtype=dtype).round_()
        for tensor in draw.sample([d_y, x, w], draw.randint(0, 3)):
            for _ in range(3):
                tensor[draw.randrange(len(tensor)), draw.choice([0, -1])] = draw.choice(SPECIAL)
        for a, b in [(d_y, w), (d_y.T, x), (x.T, d_y)]:
            exact = a.double() @ b.double()
            check(partial(torch.mm, a, b), ours=["mm"], oracle=partial(exact.to, dtype), tolerance=0)
            assert multiplications[-1] < rows * inputs * outputs / 2


@pytest.mark.parametrize("kept", [[], [0], [-1], slice(100), slice(100, None)], ids=str)
def test_no_rows_and_rows_at_either_end(check, multiplications, kept):
    d_y, x, w = torch.zeros(300, 256), torch.randn(300, 256), torch.randn(256, 256)
    d_y[kept] = torch.randn(d_y[kept].shape)
    check(lambda: (d_y @ w, d_y.T @ x), ours=["mm"])
    assert 0 < max(multiplications) <= (len(d_y[kept]) + 1) * 256 * 256


def test_a_few_zero_rows_are_not_worth_a_copy(multiplications):
    d_y, x = torch.randn(2, 256, 256)
    d_y[:2] = 0
    with replaced(products.KERNELS):
        torch.mm(d_y, x), torch.mm(d_y.T, x)
    assert multiplications == [256**3] * 2


def test_a_product_too_small_to_search_stays_with_a_fast_library(check, monkeypatch):
    monkeypatch.setattr(cpu, "gemm_dtypes", frozenset)
    a = torch.randn(128, 128)
    check(lambda: a @ a, theirs=["mm"])


def test_ignored_labels_cost_no_backward_products(check, derivatives, multiplications):
    labels = torch.randint(500, (200,))
    labels[50:] = -100

    def loss(x, w):
        return F.cross_entropy(F.linear(x, w), labels)

    check(partial(derivatives, loss, torch.randn(200, 128), torch.randn(500, 128) / 10), ours=["mm"])
    assert sorted(count // (128 * 500) for count in multiplications) == [50, 51, 200]
