"""Lets `torch.testing.assert_close` compare a subclass of float, which it looks up by its exact type."""

import pkgutil

import torch

from paceline._torch.probe import PrivateApi

_DTYPES = "torch.testing._comparison:NumberPair._TYPE_TO_DTYPE"
NUMBER_TYPES = PrivateApi("Comparing a step's loss with torch.testing", _DTYPES)


def register_float(kind: type[float]) -> None:
    """Have numbers of this class compared as floats are."""
    if NUMBER_TYPES.is_available:
        pkgutil.resolve_name(_DTYPES)[kind] = torch.float64
