"""Follows results that depend on a share's padding where there is no gradient to do so, as in evaluation."""

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from paceline.executor.data.tracked_tensor import tensors_among

_EXPORTS = frozenset({"item", "tolist", "numpy", "array", "float", "int"})
_WITH_TEMPLATE = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})


class Dependents:
    """The tensors that are computed from a reading of padding, each with the text of its refusal."""

    def __init__(self) -> None:
        self._refusals = WeakIdKeyDictionary()
        self._exported: str | None = None  # That of one which has become a Python value or an array.

    def add(self, tensor: Tensor, refusal: str) -> None:
        """Note the result of a reading of padding."""
        self._refusals[tensor] = refusal

    def follow(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Pass the refusal of a call's operand on to its results."""
        if not self._refusals or name.startswith("new_") or name.endswith("_like"):
            return
        operands = tensors_among(args[:1] if name in _WITH_TEMPLATE else (*args, *kwargs.values()))
        refusal = next(filter(None, map(self._refusals.get, operands)), None)
        if refusal is None:
            return
        results = tensors_among([result])
        for tensor in results:
            self._refusals[tensor] = refusal
        if name in _EXPORTS and not results:
            self._exported = refusal

    def refusal_of(self, value: object) -> str | None:
        """Why a value would not be one process's. A number is taken to be from any exported tensor."""
        return self._refusals.get(value) if isinstance(value, Tensor) else self._exported
