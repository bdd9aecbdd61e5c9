from functools import partial

import torch
import torch.nn.functional as F

from paceline.kernels.fast.layers.layer_norm import KERNELS


def gradients(d_y, x, shape, *parameters):
    inputs = [tensor.detach().requires_grad_() for tensor in (x, *parameters)]
    return torch.autograd.grad(F.layer_norm(inputs[0], shape, *inputs[1:]), inputs, d_y)


def test_random_shapes_with_rows_of_zeros(draw, check):
    for _ in range(15):
        shape = draw.choice([(draw.randint(16, 900),), (draw.randint(4, 30), draw.randint(4, 30))])
        parameters = torch.randn(2, *shape)[: draw.randint(0, 2)]
        x, d_y = torch.randn(2, 3, 1 + (1 << 15) // torch.Size(shape).numel(), *shape)
        check(partial(gradients, d_y, 5 + x, shape, *parameters), theirs=KERNELS)
        d_y[:, d_y.shape[1] // 3 :] = 0
        check(partial(gradients, d_y, 5 + x, shape, *parameters), ours=KERNELS)


def test_a_row_of_zeros_that_meets_a_nan_or_an_infinity(draw, check):
    for operand in range(3):
        for special in (torch.nan, torch.inf):
            x, d_y = torch.randn(2, 700, 101)
            weight, bias = torch.randn(2, 101)
            d_y[200:] = 0
            (x[500], weight, d_y[500])[operand][-1] = special

            def where_finite(x=x, d_y=d_y, weight=weight, bias=bias):
                return [g.where(g.isfinite(), torch.nan) for g in gradients(d_y, x, (101,), weight, bias)]

            check(where_finite, ours=KERNELS)


def test_other_calls_go_to_the_original(check):
    x, d_y = torch.randn(700, 128), torch.zeros(700, 128)
    check(partial(gradients, d_y.double(), x.double(), (128,)), theirs=KERNELS)
    check(partial(gradients, d_y.T, x.T, (700,)), theirs=KERNELS)
    check(partial(gradients, d_y[:9], x[:9], (128,)), theirs=KERNELS)
