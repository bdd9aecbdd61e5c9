from functools import partial

import pytest
import torch
import torch.nn.functional as F

from paceline.kernels.fast.layers.tanh import GELU_KERNELS, KERNELS
from paceline.kernels.overrides import replaced


def test_relative_error_at_every_magnitude(draw):
    x = torch.cat([torch.logspace(-37, 38, 50_001), torch.linspace(0, 10, 50_000), torch.tensor([torch.inf])])
    x = torch.cat([x, -x])
    with replaced(KERNELS):
        actual = x.tanh()
    torch.testing.assert_close(actual.double(), x.double().tanh(), rtol=3e-7, atol=0)


def test_nan_and_gradients(draw, check, derivatives):
    x = torch.randn(257, 1, 259)
    x[-1, 0, -1] = torch.nan
    check(partial(derivatives, torch.tanh, x, order=2), ours=KERNELS)
    check(x.transpose(0, 1).tanh, ours=KERNELS)


def test_other_calls_go_to_the_original(check):
    x = torch.randn(300, 300)
    for other in (x.t(), x.double(), x.long(), x[:0]):
        check(other.tanh, theirs=KERNELS)
    check(lambda: F.gelu(x), theirs=["gelu"])
    check(lambda: F.gelu(x, approximate="cubic"))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-7), (torch.bfloat16, 4e-3)])
def test_gelu_and_its_gradient(draw, check, derivatives, dtype, tolerance):
    x = 3 * torch.randn(257, 259).to(dtype)
    x[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    gelu = partial(derivatives, partial(F.gelu, approximate="tanh"), x)
    check(gelu, ours=GELU_KERNELS, tolerance=4 * tolerance)
    check(x.tanh, ours=KERNELS, tolerance=tolerance)
