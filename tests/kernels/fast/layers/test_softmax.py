from functools import partial

import pytest
import torch
import torch.nn.functional as F


def test_random_rows_with_masked_and_non_finite_scores(draw, check, derivatives):
    for _ in range(15):
        length = draw.randint(2, 300)
        x = torch.randn(2, 1 + (1 << 15) // length, length) * draw.choice([1, 50])
        x[torch.rand(x.shape) < 0.3] = -torch.inf
        x[0, 0], x[0, 1, 0], x[0, 2, -1] = -torch.inf, torch.nan, torch.inf
        check(partial(derivatives, lambda x: torch._safe_softmax(x, -1), x, order=2), ours=["_safe_softmax"])


def test_attention_with_dropout_uses_it(draw, check):
    def attend(q):
        torch.manual_seed(0)
        return F.scaled_dot_product_attention(q, q, q, dropout_p=0.1, is_causal=True)

    check(partial(attend, torch.randn(2, 2, 128, 32)), ours=["_safe_softmax", "bmm"])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 8e-3)])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_gradients_with_rows_of_zeros(draw, check, name, dtype, tolerance):
    operator = f"_{name}_backward_data"
    for _ in range(8):
        length = draw.randint(2, 3000)
        x, d_y = torch.randn(2, 8 + (1 << 16) // length, length).to(dtype)
        x[:6, -1] = torch.tensor([torch.nan, torch.inf, -torch.inf] * 2)
        y = getattr(x, name)(-1)
        gradient = partial(getattr(torch.ops.aten, operator), d_y, y, -1, dtype)
        check(gradient, theirs=[operator])
        d_y[3 : len(d_y) * 3 // 4] = 0
        d_y[6, -1] = draw.choice([1, torch.nan, torch.inf])
        check(gradient, ours=[operator], tolerance=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.bfloat16, 8e-3)])
def test_log_softmax_over_a_large_vocabulary(draw, check, derivatives, dtype, tolerance):
    for _ in range(4):
        length = draw.randint(512, 60_000)
        x = (torch.randn(5 + (1 << 19) // length, length) * draw.choice([1, 50]) - 100).to(dtype)
        x[0], x[1, 0], x[2, -1], x[3, ::2] = -torch.inf, torch.nan, torch.inf, -torch.inf
        both = partial(derivatives, lambda x: x.log_softmax(1), x)
        check(lambda x=x: x.log_softmax(1), ours=["_log_softmax"], tolerance=tolerance)
        if dtype is torch.float32:
            check(both, ours=["_log_softmax", "_log_softmax_backward_data"])


def test_other_calls_go_to_the_original(check):
    x = torch.randn(300, 300)
    for arguments in [(x, 0), (x.t(), 1), (x.double(), 1), (x, 1, torch.float64), (x[:0], 1)]:
        check(partial(torch._safe_softmax, *arguments), theirs=["_safe_softmax"])
    check(lambda: torch._safe_softmax(x, 2))
    for other, dim in [(x, 1), (torch.randn(1024, 1024), 0), (torch.randn(1024, 1024).T, 1)]:
        check(partial(other.log_softmax, dim), theirs=["_log_softmax"])
