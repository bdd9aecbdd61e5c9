"""Guards `.grad` between `executor.reduce` and `optimizer.step`, where the strategy keeps the gradient.

With `.grad` left at None, `clip_grad_norm_` and the like would skip those parameters without a word.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch import Tensor

from paceline.errors import PacelineError

_REFUSAL = (
    "Between executor.reduce and optimizer.step, this strategy's gradients cannot be read or changed. To "
    "clip, give the executor max_grad_norm. For anything else, use executor.backward in place of reduce."
)


class _Placeholder(Tensor):
    """A tensor that raises on any use."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        raise PacelineError(_REFUSAL)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return "<a gradient that waits for optimizer.step()>"


class GradPlaceholders:
    """A placeholder for each parameter's gradient. They take no memory."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._installed: list[tuple[Tensor, Tensor]] = []

    @functools.cached_property
    def _placeholders(self) -> list[Tensor]:
        return [p.detach().new_zeros(()).expand(p.shape).as_subclass(_Placeholder) for p in self._parameters]

    def install(self, has_gradient: Sequence[bool]) -> None:
        """Put one in the `.grad` of each parameter that has a joint gradient, but not there."""
        for parameter, placeholder, is_used in zip(
            self._parameters, self._placeholders, has_gradient, strict=True
        ):
            if is_used and parameter.grad is None:
                parameter.grad = placeholder
                self._installed.append((parameter, placeholder))

    def require_untouched(self) -> None:
        """Raise a `PacelineError` if the program has replaced one, as `zero_grad` does."""
        if any(parameter.grad is not placeholder for parameter, placeholder in self._installed):
            raise PacelineError(_REFUSAL)

    def remove(self) -> None:
        """Clear each `.grad` that `install` has set."""
        for parameter, _ in self._installed:
            parameter.grad = None
        self._installed.clear()
