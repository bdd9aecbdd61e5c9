from functools import partial

import pytest
import torch
import torch.nn.functional as F

from paceline.kernels.fast.conv.pooling import KERNELS


def test_random_windows_with_ties_and_special_values(draw, check):
    for _ in range(40):
        size = [draw.randint(5, 40) for _ in range(2)]
        window = [draw.randint(1, 5) for _ in range(2)]
        x = torch.randn(3, 2 + (1 << 16) // (3 * size[0] * size[1]), *size).round()
        for special in (torch.nan, torch.inf, -torch.inf):
            x[torch.rand(x.shape) < 0.03] = special
        x[0, 0] = -torch.inf
        options = {
            "stride": draw.choice([None, 2, (1, 3), (4, 2)]),
            "padding": [draw.randint(0, side // 2) for side in window],
            "ceil_mode": draw.random() < 0.5,
        }
        check(partial(F.max_pool2d, x, window, return_indices=True, **options), ours=KERNELS, tolerance=0)


def test_the_gradient(draw, check, derivatives):
    pool = partial(F.max_pool2d, kernel_size=3, stride=2, padding=1)
    check(partial(derivatives, pool, torch.randn(5, 33, 20, 21)), ours=KERNELS, tolerance=0)


def test_other_calls_go_to_the_original(check):
    x = torch.randn(4, 64, 20, 20)
    for other in (x.double(), x.to(memory_format=torch.channels_last), x.flatten(0, 1), x[:1, :1]):
        check(partial(F.max_pool2d, other, 2), theirs=KERNELS)
    check(partial(F.max_pool2d, x, 2, dilation=2), theirs=KERNELS)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 0},
        {"kernel_size": 30},
        {"stride": 0},
        {"padding": 2},
        {"padding": -1},
        {"stride": [1] * 3},
    ],
)
def test_bad_input_raises_the_same_error(check, options):
    check(partial(F.max_pool2d, torch.randn(4, 64, 20, 20), **{"kernel_size": 3} | options))
