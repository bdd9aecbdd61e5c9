from functools import partial

import pytest
import torch
import torch.nn.functional as F

from paceline.kernels.fast.layers import dropout

pytestmark = pytest.mark.skipif(not dropout._matches_torch(), reason="this build draws masks with MKL")


def test_the_mask_and_all_later_draws_are_torchs_own(draw, check):
    def drop(seed, before, x, p):
        torch.manual_seed(seed)
        torch.rand(before)
        torch.randn(1)  # Leaves a second normal waiting in the generator.
        return F.dropout(x, p), F.dropout(x, p), torch.randn(1), torch.rand(700)

    for before in (0, 1, 619, 620, 621, 622, 623, 624, *(draw.randint(0, 2000) for _ in range(12))):
        x = draw.tensor(draw.choice([312, 313, draw.randint(64, 400)]), 2, draw.randint(32, 40))
        check(
            partial(drop, draw.getrandbits(60), before, x, draw.random()), ours=dropout.KERNELS, tolerance=0
        )


def fresh(tensor, p):
    generator = torch.Generator().manual_seed(3)
    return tensor.bernoulli_(p, generator=generator).clone(), generator.get_state()


def test_a_new_generator_of_the_callers(check):
    check(partial(fresh, torch.empty(5000), 0.2), ours=dropout.KERNELS, tolerance=0)


def test_other_calls_go_to_the_original(check):
    x = torch.empty(10_000)
    for tensor, p in [(x[::2], 0.5), (x[:0], 0.5), (x.double(), 0.5), (x, 0.0), (x, 1.0)]:
        check(partial(fresh, tensor, p), theirs=dropout.KERNELS, tolerance=0)
    for tensor, p in [(x, 1.5), (x, torch.nan), (x.expand(2, -1), 0.5)]:
        check(partial(fresh, tensor, p))
