from functools import partial

import torch
import torch.nn.functional as F

from paceline.kernels.fast.layers.batch_norm import KERNELS


def train(derivatives, x, *affine, order=1):
    statistics = torch.full(x.shape[1:2], 0.5), torch.full(x.shape[1:2], 2.0)

    def normalise(x, *affine):
        return F.batch_norm(x, *statistics, *affine, training=True, momentum=0.3)

    return derivatives(normalise, x, *affine, order=order), statistics


def test_random_shapes(draw, check, derivatives):
    for _ in range(8):
        shape = [draw.randint(2, 40), *(draw.randint(16, 21) for _ in range(draw.randint(1, 3)))]
        x = torch.randn(1 + (1 << 19) // torch.Size(shape).numel(), *shape) * 3 + draw.choice([0, 20])
        affine = torch.randn(draw.choice([0, 1, 2]), shape[0])
        check(partial(train, derivatives, x, *affine), ours=KERNELS, tolerance=1e-4)


def test_constant_and_non_finite_channels_and_no_statistics(draw, check, derivatives):
    x = torch.randn(32, 16, 33, 33)
    x[:, 0], x[3, 1, 2, 2], x[3, 2, 32, 32] = 0, torch.nan, torch.inf
    check(partial(train, derivatives, x), ours=KERNELS)
    check(partial(derivatives, lambda x: F.batch_norm(x, None, None, training=True), x), ours=KERNELS)


def test_second_derivatives(draw, check, derivatives):
    x, weight = torch.randn(32, 16, 32, 32), torch.randn(16)
    check(partial(train, derivatives, x, weight, order=2), ours=KERNELS, tolerance=1e-3)


def test_other_calls_go_to_the_original(check, derivatives):
    x, ones = torch.randn(32, 16, 32, 32), torch.ones(16)
    for other in (x.bfloat16(), x.to(memory_format=torch.channels_last), x.view(-1, 16), x[:1]):
        check(partial(train, derivatives, other), theirs=KERNELS)
    check(partial(derivatives, lambda x: F.batch_norm(x, ones, ones), x), theirs=KERNELS)
    check(partial(train, derivatives, x, ones[1:]))
    check(partial(train, derivatives, x, ones.double()))
    check(partial(train, derivatives, x[:0]))
