"""Conversions between float32 and the 16-bit floats against PyTorch's, for scalars and for vectors."""

import functools

import pytest
import torch

from paceline.jit.compile import kernel, variant
from paceline.jit.pointers import at
from paceline.jit.target import LANES
from paceline.jit.vectors import loader, storer
from paceline.kernels.dtypes import FORMATS, dtype_name, half_format

HALF_DTYPES = [dtype for dtype in (torch.bfloat16, torch.float16) if dtype in FORMATS]

pytestmark = pytest.mark.parametrize("dtype", HALF_DTYPES, ids=dtype_name)


def scalar_kernel(source, target, checks_nan=True):
    source_type, _, widen, _ = FORMATS[source]
    target_type, _, _, narrow = FORMATS[target] if checks_nan else half_format(target, checks_nan=False)

    def convert_scalars(inputs, outputs, count):
        for i in range(count):
            at(outputs, target_type)[i] = narrow(widen(at(inputs, source_type)[i]))

    return kernel(variant(convert_scalars, dtype_name(source), dtype_name(target), int(checks_nan)))


def vector_kernel(source, target):
    load = loader(dtype_name(source))
    store = storer(dtype_name(target))
    source_bytes = source.itemsize
    target_bytes = target.itemsize

    def convert_vectors(inputs, outputs, count):
        for i in range(0, count, LANES):
            store(outputs + target_bytes * i, load(inputs + source_bytes * i, count - i), count - i)

    return kernel(variant(convert_vectors, dtype_name(source), dtype_name(target)))


def assert_converts_as_torch(make_kernel, values, dtype):
    """Every number must have PyTorch's bits, which includes the sign of zero. A NaN may be any NaN."""
    actual = torch.empty(len(values), dtype=dtype)
    make_kernel(values.dtype, dtype)(values.data_ptr(), actual.data_ptr(), len(values))
    expected = values.to(dtype)
    is_number = ~expected.isnan()
    assert torch.equal(~actual.isnan(), is_number)
    assert torch.equal(actual[is_number].view(torch.uint8), expected[is_number].view(torch.uint8))


def every_value(dtype):
    """All bit patterns: both zeros, the subnormals, both infinities, and every NaN."""
    return torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)


@pytest.mark.parametrize("make_kernel", [scalar_kernel, vector_kernel])
def test_every_value_is_widened_exactly(make_kernel, dtype):
    assert_converts_as_torch(make_kernel, every_value(dtype), torch.float32)


@pytest.mark.parametrize("make_kernel", [scalar_kernel, vector_kernel])
def test_ties_overflows_infinities_and_nans_are_rounded_as_in_torch(make_kernel, dtype):
    # The offsets reach each side of either dtype's ties. Added to an infinity they make NaNs whose only set
    # mantissa bits are dropped, and added to bfloat16's last NaN, one that rounding would carry over to zero.
    offsets = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    exact = torch.cat([every_value(each).float() for each in HALF_DTYPES])
    values = (exact.view(torch.int32)[:, None] | offsets).flatten().view(torch.float32)
    assert_converts_as_torch(make_kernel, values[:-1], dtype)  # An odd count leaves a partial vector.


def test_rounding_without_the_nan_check_keeps_every_value_of_the_dtype(dtype):
    """The update rules rely on this: their NaNs come from 16-bit values, and so have no low bits set."""
    unchecked = functools.partial(scalar_kernel, checks_nan=False)
    assert_converts_as_torch(unchecked, every_value(dtype).float(), dtype)
