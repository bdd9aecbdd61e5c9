from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

from paceline.kernels.fast.layers.attention import KERNELS

FORWARD, BACKWARD = KERNELS


def test_random_shapes_strides_and_masks(draw, check, derivatives):
    for _ in range(30):
        queries, keys, width = draw.randint(40, 300), draw.randint(40, 300), draw.choice([8, 24, 64, 70])
        key_heads, group = draw.randint(1, 2), draw.randint(1, 2)
        heads = key_heads * group
        count = 1 + (1 << 20) // (heads * queries * keys * width)
        q = draw.tensor(count, heads, queries, width, rows=True)
        k, v = (draw.tensor(count, key_heads, keys, width, rows=True) for _ in range(2))
        options = {"scale": draw.choice([None, 0.3]), "enable_gqa": group > 1}
        shape = draw.choice([None, None, (queries, keys), (count, 1, 1, keys), (1, heads, queries, keys)])
        if shape is None:
            options["is_causal"] = draw.random() < 0.7
        else:
            options["attn_mask"] = draw.choice([draw.tensor(*shape, rows=True), torch.rand(shape) < 0.7])
        check(partial(derivatives, partial(attend, **options), q, k, v), ours=KERNELS)


@pytest.mark.parametrize("masked", [-torch.inf, torch.finfo(torch.float32).min])
def test_fully_masked_rows(draw, check, derivatives, masked):
    mask = torch.zeros(100, 100)
    mask[5], mask[99], mask[7, :50] = masked, masked, masked
    check(partial(derivatives, partial(attend, attn_mask=mask), *torch.randn(3, 2, 2, 100, 32)), ours=KERNELS)


def test_a_nan_reaches_only_its_own_query(draw, check):
    q, k, v = torch.randn(3, 2, 2, 100, 32)
    q[1, 1, 7, 3] = torch.nan
    check(lambda: attend(q, k, v), ours=[FORWARD])


def test_the_log_sum_exp_and_a_broadcast_gradient(draw, check):
    q, k, v = torch.randn(3, 2, 2, 100, 32, requires_grad=True)
    check(lambda: getattr(torch.ops.aten, FORWARD)(q, k, v), ours=[FORWARD])
    check(lambda: torch.autograd.grad(attend(q, k, v).sum(), [q, k, v]), ours=KERNELS)


def test_memory_is_linear_in_the_length(check):
    q = torch.randn(1, 1, 4096, 8)

    def largest_allocation():
        with torch.profiler.profile(profile_memory=True) as profile:
            result = attend(q, q, q)
        assert max(event.cpu_memory_usage for event in profile.events()) < 4096 * 4096
        return result

    check(largest_allocation, ours=[FORWARD])


def test_other_calls_go_to_the_original(check, derivatives):
    q = torch.randn(2, 2, 100, 32)
    for x in (q.double(), q[:, :, :4]):
        check(partial(derivatives, attend, x, x, x), theirs=KERNELS)
    check(lambda: attend(q, q, q, q[0, 0, :, :1]), theirs=[FORWARD])
    check(lambda: attend(q[:0], q[:0], q[:0]))
    check(lambda: getattr(torch.ops.aten, FORWARD)(q, q[..., 1:], q[..., 1:]))
    check(lambda: getattr(torch.ops.aten, FORWARD)(q, q, q, 0.5))
