import math

import pytest
import torch

from paceline.kernels.compress import Compression, decode_sum, encode


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("length", [0, 1, 5, 200_003])
def test_two_bits_against_the_rule_in_plain_operations(dtype, length):
    torch.manual_seed(length)
    wide = torch.promote_types(dtype, torch.float32)
    residuals, expected = torch.zeros(3, length, dtype=dtype), torch.zeros(3, length, dtype=dtype)
    for _ in range(4):
        gradients = (torch.randn(3, length) * 2).round().div(4).to(dtype)  # Many lie on the threshold.
        values = expected.to(wide) + gradients
        sent = 0.5 * (values >= 0.5) - 0.5 * (values <= -0.5)
        expected = (values - sent).to(dtype)
        codes = torch.stack([encode(*pair, 0.5) for pair in zip(gradients, residuals, strict=True)])
        total = torch.empty(length, dtype=dtype)
        decode_sum(total, codes, 0.5)
        assert codes.shape == (3, math.ceil(length / 4))
        assert total.equal(sent.sum(0).to(dtype)) and residuals.equal(expected)


def test_a_value_that_is_not_finite_arrives_as_nan_once():
    residual, total = torch.full([3], 0.25), torch.empty(3)
    decode_sum(total, encode(torch.tensor([math.nan, 1, -math.inf]), residual, 0.5)[None], 0.5)
    assert total.isnan().tolist() == [True, False, True] and residual.tolist() == [0.25, 0.75, 0.25]


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ("2bit", "is a dict"),
        ({"type": "1bit"}, "not '1bit'"),
        ({"type": "2bit", "threshold": 0}, "positive number"),
        ({"type": "2bit", "treshold": 1}, "no setting 'treshold'"),
        ({"type": "fp16", "threshold": 1}, "no setting 'threshold'"),
    ],
)
def test_bad_settings_are_named(settings, text):
    with pytest.raises((TypeError, ValueError), match=text):
        Compression.parse(settings)


@pytest.mark.parametrize("kind", ["2bit", "fp16", "bf16"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_every_kind_is_summed_in_order_and_rounded_once(kind, dtype):
    torch.manual_seed(0)
    compression = Compression.named(kind, 0.5)
    gradients = torch.randn(5, 21).to(dtype)
    if kind == "2bit":
        codes = [encode(gradient, torch.zeros_like(gradient), 0.5) for gradient in gradients]
        sent = 0.5 * (gradients >= 0.5) - 0.5 * (gradients <= -0.5)
    else:
        sent = gradients.to(compression.dtype)
        codes = list(sent)
    assert (codes[0].dtype, codes[0].nbytes) == (compression.code_dtype, compression.code_bytes(21))
    expected = sum(sent.to(torch.promote_types(dtype, torch.float32))).to(dtype).view(3, 7)
    for given in (codes, torch.stack(codes)):
        total = torch.empty_like(expected)
        compression.decode_sum(total, given)
        assert total.equal(expected)
