"""Lets `torch.testing.assert_close` compare a subclass of float, where it demands the exact type."""

import pkgutil
from typing import Any

from paceline._torch.probe import PrivateApi

_PAIR = "torch.testing._comparison:NumberPair"
NUMBER_PAIR = PrivateApi("Comparing a step's loss with torch.testing", f"{_PAIR}._to_number")


def register_float(kind: type[float]) -> None:
    """Have numbers of this class compared as floats."""
    if not NUMBER_PAIR.is_available:
        return
    pair = pkgutil.resolve_name(_PAIR)
    to_number = pair._to_number

    def to_plain_number(self: Any, number: Any, **options: Any) -> Any:
        return to_number(self, float(number) if type(number) is kind else number, **options)

    pair._to_number = to_plain_number
