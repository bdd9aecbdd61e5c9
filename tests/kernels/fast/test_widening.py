from functools import partial

import pytest
import torch
import torch.nn.functional as F

from paceline.kernels.fast import routes
from paceline.kernels.fast.conv import convolution
from paceline.kernels.fast.cpu import HALF_DTYPES
from paceline.kernels.fast.layers import attention
from paceline.kernels.overrides import replaced

pytestmark = pytest.mark.parametrize("dtype", sorted(HALF_DTYPES, key=str), ids=str)


def results(function, d_y, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    y = function(*inputs)
    return y, *torch.autograd.grad(y, inputs, d_y.to(y.dtype))


def rounded_once(function, d_y, *inputs):
    return [each.to(d_y.dtype) for each in results(function, d_y, *(tensor.double() for tensor in inputs))]


@pytest.mark.parametrize("options", [{"padding": 1}, {"stride": 2}, {"groups": 2}], ids=str)
def test_convolutions_are_the_exact_sum_rounded_once(draw, check, dtype, options):
    convolve = partial(F.conv2d, **options)
    shapes = (6, 64, 17, 16), (64, 64 // options.get("groups", 1), 3, 3), (64,)
    tensors = [torch.randint(-4, 5, shape).to(dtype) for shape in shapes]
    d_y = torch.randint(-4, 5, convolve(*(tensor.float() for tensor in tensors)).shape).to(dtype)
    reached = {"theirs" if "groups" in options else "ours": convolution.KERNELS}
    oracle = partial(rounded_once, convolve, d_y, *tensors)
    check(partial(results, convolve, d_y, *tensors), oracle=oracle, tolerance=0, **reached)


@pytest.mark.parametrize("masked", [False, True])
def test_attention(draw, check, dtype, masked):
    d_y, *tensors = torch.randn(4, 2, 3, 100, 32).to(dtype)
    options = {"attn_mask": torch.rand(2, 1, 100, 100) < 0.7} if masked else {"is_causal": True}
    attend = partial(F.scaled_dot_product_attention, **options)
    oracle = partial(rounded_once, attend, d_y, *tensors)
    check(
        partial(results, attend, d_y, *tensors),
        ours=attention.KERNELS,
        oracle=oracle,
        tolerance=torch.finfo(dtype).eps,
    )


def nan_where_not_finite(tensors):
    """Winograd's transforms may turn an infinity into a NaN."""
    return [tensor.where(tensor.isfinite(), torch.nan) for tensor in tensors]


@pytest.mark.parametrize("special", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize(("side", "stride"), [(3, 1), (3, 2), (1, 1)], ids=["Winograd", "im2col", "1x1"])
def test_convolutions_keep_a_value_that_is_not_finite_to_its_own_outputs(check, dtype, side, stride, special):
    torch.manual_seed(0)
    convolve = partial(F.conv2d, stride=stride, padding=side // 2)
    x, w = (torch.randint(1, 3, shape).to(dtype) for shape in [(8, 64, 16, 16), (64, 64, side, side)])
    d_y = torch.ones_like(convolve(x.float(), w.float()), dtype=dtype)
    x[1, 5, 6, 8] = d_y[2, 7, 3, 4] = special
    expected = nan_where_not_finite(rounded_once(convolve, d_y, x, w))
    assert all(tensor.isnan().any() and not tensor.isnan().all() for tensor in expected)
    check(
        lambda: nan_where_not_finite(results(convolve, d_y, x, w)),
        ours=convolution.KERNELS,
        oracle=lambda: expected,
        tolerance=0,
    )


@pytest.mark.parametrize("special", [torch.inf, torch.nan])
@pytest.mark.parametrize("operand", range(4), ids=["gradient", "query", "key", "value"])
def test_attention_keeps_a_value_that_is_not_finite_to_its_own_head(check, dtype, operand, special):
    torch.manual_seed(0)
    tensors = torch.randn(4, 2, 3, 100, 32).to(dtype)
    tensors[operand, 1, 2, 7, 3] = special
    mask = torch.zeros(100, 100, dtype=dtype)
    mask[:, 50:60] = -torch.inf

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask.to(q.dtype))

    expected = nan_where_not_finite(rounded_once(attend, *tensors))
    assert any(tensor[1, 2].isnan().any() for tensor in expected)
    assert not any(tensor[:, :2].isnan().any() for tensor in expected)
    check(
        lambda: nan_where_not_finite(results(attend, *tensors)),
        ours=attention.KERNELS,
        oracle=lambda: expected,
        tolerance=torch.finfo(dtype).eps,
    )


def test_autocast_keeps_its_dtype(dtype):
    x, w = torch.randn(4, 64, 16, 16), torch.randn(64, 64, 3, 3)
    with replaced(routes.chosen()), torch.autocast("cpu", dtype):
        y, _, d_w = results(F.conv2d, torch.ones(4, 64, 14, 14), x, w)
    expected, _, expected_d_w = rounded_once(F.conv2d, torch.ones_like(y), x.to(dtype), w.to(dtype))
    torch.testing.assert_close(y, expected, rtol=torch.finfo(dtype).eps, atol=1e-3)
    torch.testing.assert_close(d_w, expected_d_w.float(), rtol=torch.finfo(dtype).eps, atol=1e-3)


def test_mixed_dtypes_raise_the_same_error(check, dtype):
    x, w = torch.randn(4, 64, 16, 16), torch.randn(64, 64, 3, 3)
    check(lambda: F.conv2d(x.to(dtype), w))
    check(lambda: F.conv2d(x, w.to(dtype)))
    check(lambda: F.conv2d(x.to(dtype), w.to(dtype), torch.ones(64)))
