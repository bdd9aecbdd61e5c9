"""One rank's loss, and how its backward pass is seeded to make it the right part of the joint loss."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, _engine_run_backward

from paceline import gpu
from paceline.executor.data import batch_context
from paceline.executor.loss import autograd_terms
from paceline.executor.loss.autograd_terms import Term, Unreadable
from paceline.executor.loss.term_values import value_of

Weight = float | torch.Tensor | str | None


class Loss:
    """`counts` has, for each of the loss's terms, how many things it is a mean over on this rank."""

    def __init__(
        self, tensor: torch.Tensor, weight: Weight, is_sum: bool, scale: Callable[..., Any] | None = None
    ) -> None:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"The loss must be a tensor, not {type(tensor).__name__}.")
        if tensor.numel() != 1:
            raise ValueError(f"The loss must be one number, but has shape {list(tensor.shape)}.")
        self._tensor, self._scale, self.is_filler = (
            tensor,
            scale,
            batch_context.use_for_loss(weight is not None),
        )
        self._read = gpu.read_later(tensor) if gpu.holds(tensor) else partial(float, tensor.item())
        stated = 0.0 if self.is_filler else _stated(weight)
        if tensor.grad_fn is None and stated != 0:
            raise ValueError("The loss has no gradient: was it computed under torch.no_grad(), or detached?")
        if is_sum and stated != 0:
            stated = 1.0
        self.assumes_equal_shares = not is_sum and _is_equal_share(weight)
        self._terms: list[Term] = [] if stated is not None else autograd_terms.read(tensor)
        known = [term.weight for term in self._terms if term.weight is not None] or [
            1.0 if stated is None else stated
        ]
        self.counts = [known[0] if term.weight is None else term.weight for term in self._terms] or known
        self.factors = [term.factor for term in self._terms] or [1.0]
        if not all(0 <= count < math.inf for count in self.counts):
            raise Unreadable(f"its count is {self.counts}")

    @property
    def value(self) -> float:
        """On a GPU this waits for the forward pass, so it is best read once the backward pass is launched."""
        return self._read()

    def numbers(self) -> tuple[float, int, int, bool]:
        """What may show a false count: a number that divides a sum, the values summed, this rank's samples,
        and whether the loss averages one mean for each sample.
        """
        samples = batch_context.samples() or 0
        divisor, summed = next(((term.divisor, term.summed) for term in self._terms if term.summed), (0.0, 0))
        is_loop = len(self._terms) == samples > 1 and are_equal([1 / samples, *self.factors])
        return divisor, summed, samples, is_loop

    def matters(self, everyone_is_empty: bool = False) -> bool:
        """Whether this rank's gradients count. If not they are dropped: a zero seed clears no NaN."""
        if any(self.counts):
            return True
        seeds_safely = bool(self._terms) or math.isfinite(self.value)
        return not self.is_filler and seeds_safely and (batch_context.entangled or everyone_is_empty)

    def backward(self, shares: Sequence[float]) -> None:
        """Backpropagate each term times its share."""
        tensor = self._tensor
        if tensor.grad_fn is None:
            return
        if not self._terms or (all(self.counts) and are_equal(shares)):
            _run_backward([tensor], [torch.full_like(tensor, shares[0])], self._scale)
            return
        edges, seeds = [], []
        for share, term in zip(shares, self._terms, strict=True):
            # From below the division, where a count of zero has made no NaN yet.
            output = term.edge[0]._input_metadata[term.edge[1]]
            seed = share and share * term.factor / term.divisor
            edges.append(GradientEdge(*term.edge))
            seeds.append(torch.full(output.shape, seed, dtype=output.dtype, device=output.device))
        _run_backward(edges, seeds, self._scale)

    def part(self, shares: Sequence[float]) -> float:
        """What this rank adds to the joint loss."""
        if not any(shares):
            return 0.0
        if are_equal(shares):
            return shares[0] * self.value
        part, rest, unknown = 0.0, self.value, []
        for share, term in zip(shares, self._terms, strict=True):
            output = value_of(term.edge[0])
            if share and output is None:
                unknown.append(share)
            elif share and output is not None:
                part += share * output * term.factor / term.divisor
                rest -= output * term.factor / term.divisor
        if unknown and not (are_equal(unknown) and all(self.counts)):
            return math.nan
        return part + (unknown or shares)[0] * rest if all(self.counts) else part


def _run_backward(
    roots: Sequence[torch.Tensor | GradientEdge],
    seeds: Sequence[torch.Tensor],
    scale: Callable[..., Any] | None,
) -> None:
    """`torch.autograd.backward` without its checks of the seeds, which cost a small model 2% of its step."""
    if scale:
        seeds = [scale(seed).to(seed.dtype) for seed in seeds]
    _engine_run_backward(
        tuple(roots), tuple(seeds), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def are_equal(numbers: Sequence[float]) -> bool:
    return len(numbers) == 1 or all(math.isclose(number, numbers[0], rel_tol=1e-6) for number in numbers)


def _is_equal_share(weight: Weight) -> bool:
    """Whether ranks have shares by length, and `weight` is the size that equal shares would have."""
    placement = batch_context.placement() if isinstance(weight, Real) and batch_context.is_open() else None
    return placement is not None and weight == sum(map(len, placement.shares)) / len(placement.shares)


def _stated(weight: Weight) -> float | None:
    if weight is None:
        return None
    if isinstance(weight, str):
        samples = batch_context.samples()
        if weight != "samples":
            raise ValueError(f'weight must be a number or "samples", not {weight!r}.')
        if samples is None:
            raise ValueError(
                'weight="samples" needs one loop over executor.batches, whose batches tell their size.'
            )
        return float(samples)
    if not isinstance(weight, Real) and not (isinstance(weight, torch.Tensor) and weight.numel() == 1):
        raise TypeError(f'weight must be one number or "samples", not {weight!r}.')
    count = float(weight.item() if isinstance(weight, torch.Tensor) else weight)
    if not 0 <= count < math.inf:
        raise ValueError(f"weight must be finite and not negative, but is {count}.")
    return count
