import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from paceline.kernels.fast.conv.convolution import KERNELS


def operands(count, inputs, outputs, size, side):
    return torch.randn(count, inputs, *size), torch.randn(outputs, inputs, side, side), torch.randn(outputs)


def test_random_3x3(draw, check, derivatives):
    for _ in range(16):
        inputs, outputs = draw.randint(32, 90), draw.randint(32, 150)
        size, padding = [draw.randint(3, 22) for _ in range(2)], [draw.randint(0, 2) for _ in range(2)]
        area = (size[0] + 2 * padding[0] - 2) * (size[1] + 2 * padding[1] - 2)
        count = draw.randint(1, 6) + (1 << 23) // (9 * inputs * outputs * area)
        tensors = operands(count, inputs, outputs, size, 3)[: draw.choice([2, 3])]
        check(partial(derivatives, partial(F.conv2d, padding=padding), *tensors), ours=KERNELS)


def test_3x3_on_images_that_are_cut_into_bands(draw, check, derivatives):
    for size, padding in [((70, 61), 1), ((9, 700), 0), ((5, 600), 5), ((301, 13), (2, 1))]:
        tensors = operands(draw.randint(1, 3), draw.randint(32, 70), draw.randint(32, 70), size, 3)
        check(partial(derivatives, partial(F.conv2d, padding=padding), *tensors), ours=KERNELS)


def test_channels_last(draw, check, derivatives):
    for count, size in [(2, (70, 61)), (9, (14, 15)), (30, (3, 3)), (500, (1, 2))]:
        x, w, bias = operands(count, draw.randint(60, 90), draw.randint(60, 150), size, 3)
        x, w = (tensor.to(memory_format=torch.channels_last) for tensor in (x, w))
        check(partial(derivatives, partial(F.conv2d, padding=1), x, w, bias), ours=KERNELS)


def test_random_depthwise(draw, check, derivatives):
    for _ in range(16):
        channels, size = draw.randint(16, 70), [draw.randint(23, 40) for _ in range(2)]
        sides, stride = ([draw.randint(1, most) for _ in range(2)] for most in (7, 3))
        x = torch.randn(1 + (1 << 16) // (channels * math.prod(size)), channels, *size)
        w, bias = torch.randn(channels, 1, *sides), torch.randn(channels)
        x[0, 3, 11, 11], x[0, 5, 0, 0] = torch.nan, torch.inf
        padding = [draw.randint(0, side) for side in sides]
        convolve = partial(F.conv2d, stride=stride, padding=padding, groups=channels)
        reached = {"ours": ["convolution_backward"], "theirs": ["convolution"]}
        check(partial(derivatives, convolve, x, w, bias), **reached)
    check(lambda: derivatives(lambda x: convolve(x, w), x), **reached)
    check(lambda: derivatives(lambda w: convolve(x, w), w), **reached)


def test_random_1x1(draw, check, derivatives):
    for _ in range(10):
        inputs, outputs = draw.randint(16, 90), draw.randint(64, 150)
        size, stride = [draw.randint(28, 34) for _ in range(2)], [draw.randint(1, 2) for _ in range(2)]
        tensors = operands(1 + (1 << 23) // (inputs * outputs * 196), inputs, outputs, size, 1)
        check(partial(derivatives, partial(F.conv2d, stride=stride), *tensors), ours=KERNELS)


def test_random_strides(draw, check, derivatives):
    for _ in range(16):
        inputs, outputs, side = draw.randint(16, 70), draw.randint(64, 150), draw.randint(1, 3)
        size, padding = [draw.randint(5, 40) for _ in range(2)], [draw.randint(0, 2) for _ in range(2)]
        stride = draw.choice([(2, 2), (1, 2), (3, 1)])
        area = math.prod((size[i] + 2 * padding[i] - side) // stride[i] + 1 for i in range(2))
        count = draw.randint(1, 3) + (1 << 23) // (side * side * inputs * outputs * area)
        convolve = partial(F.conv2d, stride=stride, padding=padding)
        check(partial(derivatives, convolve, *operands(count, inputs, outputs, size, side)), ours=KERNELS)


@pytest.mark.parametrize("side", [1, 3])
def test_frozen_operands_and_second_derivatives(draw, check, derivatives, side):
    x, w, _ = operands(8, 64, 64, (16, 16), side)
    convolve = partial(F.conv2d, padding=side // 2)
    check(lambda: derivatives(lambda x: convolve(x, w), x), ours=KERNELS)
    check(lambda: derivatives(lambda w: convolve(x, w), w), ours=KERNELS)
    check(lambda: torch.autograd.grad(convolve(x, w.requires_grad_()).sum(), w), ours=KERNELS)
    check(lambda: derivatives(lambda x, w: convolve(x, w).square(), x, w, order=2))


def test_a_nan_reaches_only_its_neighbours(draw, check):
    x, w, _ = operands(4, 32, 32, (17, 17), 3)
    x[1, 5, 6, 7] = x[2, 31, 16, 0] = torch.nan
    check(lambda: F.conv2d(x, w, padding=1), ours=["convolution"])


def test_other_convolutions_go_to_the_original(check, derivatives):
    x, w, _ = operands(8, 64, 64, (16, 16), 3)
    last = partial(torch.Tensor.to, memory_format=torch.channels_last)
    for function, *tensors in [
        (F.conv2d, x.double(), w.double()),
        (F.conv2d, last(x), w),
        (F.conv2d, x, last(w)),
        (F.conv2d, x, last(w[..., :1, :1].contiguous())),
        (partial(F.conv2d, stride=2), last(x), last(w)),
        (partial(F.conv2d, groups=64), x, last(torch.randn(64, 1, 5, 5))),
        (F.conv2d, x[:0], w),
        (F.conv1d, x.flatten(2), w.flatten(2)),
        (F.conv_transpose2d, x, w),
        (partial(F.conv2d, stride=2), x, w[:32]),
        (partial(F.conv2d, dilation=2), x, w),
        (partial(F.conv2d, groups=2), x, w[:, :32].contiguous()),
    ]:
        check(partial(derivatives, function, *tensors), theirs=KERNELS)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w, bias: F.conv2d(x, w[:, 1:].contiguous()),
        lambda x, w, bias: F.conv2d(x, w, bias[1:]),
        lambda x, w, bias: F.conv2d(x, w, bias.double()),
        lambda x, w, bias: F.conv2d(x, w, padding=-1),
        lambda x, w, bias: F.conv2d(x, w, stride=0),
        lambda x, w, bias: F.conv2d(x, w, padding=(1, 1, 1)),
        lambda x, w, bias: F.conv2d(x.view(-1, 64, 1, 1), w),
    ],
)
def test_bad_input_raises_the_same_error(check, call):
    check(partial(call, *operands(8, 64, 64, (16, 16), 3)))
