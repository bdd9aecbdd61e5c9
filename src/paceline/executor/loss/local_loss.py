"""One rank's loss, and how its backward pass is seeded to make it the right part of the joint loss."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge

from paceline import gpu
from paceline._torch.training import autograd
from paceline.errors import PacelineError
from paceline.executor.data import batch_context
from paceline.executor.data.share import ShareContext
from paceline.executor.data.tracked_tensor import REDUCED_SHARES, untracked
from paceline.executor.gather import GATHER_ADVICE
from paceline.executor.loss import autograd_terms, term_values
from paceline.executor.loss.autograd_terms import Term, UnreadableLossError

Weight = float | torch.Tensor | str | None

_MIXED_FILLER = (
    "This loss is from several batches, as of two loops over executor.batches, and in only some of them a "
    "rank has a filler, which must not count. Make the loss a sum of means that are each of one batch, and "
    "pass no weight. Or use drop_last=True, or one loop over batches that hold both."
)


class CountEvidence(NamedTuple):
    """What may show that a number in the program only looks like a count."""

    divisor: float = 0.0  # Of the first sum that is divided by such a number.
    summed: float = 0  # How many values that sum adds up.
    samples: float = 0  # In this rank's share, or 0 if that is not known.
    has_term_per_sample: bool = False  # Whether the loss averages as many means as the share has samples.


class Loss:
    """This rank's loss, as a sum of terms that are each a mean. A stated weight makes it one term.

    Args:
        weight: What the loss is a mean over: a count, "samples", or None to read it from the graph.
        is_sum: Whether the ranks' losses are added up, so that no count is needed.
        scale: Multiplies the backward pass's seeds, as a `GradScaler` does.

    Attributes:
        context: That of the share which the loss was computed from.
        is_filler: Whether all of it is from a filler.
        has_filler: Whether any of it is.
        counts: For each term, how many things it is a mean over on this rank.
        factors: For each term, the constant that the loss multiplies it by.
    """

    def __init__(
        self, tensor: torch.Tensor, weight: Weight, is_sum: bool, scale: Callable[..., Any] | None = None
    ) -> None:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"The loss must be a tensor, not {type(tensor).__name__}.")
        if tensor.numel() != 1:
            raise ValueError(f"The loss must be one number, but has shape {list(tensor.shape)}.")
        contexts = batch_context.contexts_of_loss(tensor, is_weighted=weight is not None)
        self._tensor = tensor = untracked(tensor)
        self._scale = scale
        self._read = gpu.read_later(tensor) if gpu.holds(tensor) else partial(float, tensor.item())
        self._terms: list[Term] = []
        self.assumes_equal_shares = False
        if len(contexts) > 1 and len({context.filler_ranks for context in contexts}) > 1:
            stated = self._read_by_share(contexts, needs_no_terms=weight is not None or is_sum)
        else:
            stated = self._read_as_one_share(contexts, weight, is_sum)
        weights = [term.weight for term in self._terms if term.weight is not None]
        first_count = weights[0] if weights else stated
        # A term of parameters alone is the same on all ranks, so any count serves.
        self.counts = [first_count if term.weight is None else term.weight for term in self._terms] or [
            stated
        ]
        self.factors = [term.factor for term in self._terms] or [1.0]
        if not all(0 <= count < math.inf for count in self.counts):
            raise UnreadableLossError(f"its count is {self.counts}")

    @property
    def value(self) -> float:
        """The loss. On a GPU this waits for the forward pass, so read it once the backward is launched."""
        return self._read()

    def count_evidence(self) -> CountEvidence:
        """What ranks compare at their first step, to find a false count."""
        samples = self.context.samples or 0
        has_term_per_sample = len(self._terms) == samples > 1 and are_equal([1 / samples, *self.factors])
        for term in self._terms:
            if term.summed:
                return CountEvidence(term.divisor, term.summed, samples, has_term_per_sample)
        return CountEvidence(samples=samples, has_term_per_sample=has_term_per_sample)

    def contributes(self, everyone_is_empty: bool = False) -> bool:
        """Whether this rank's gradients count. If not they are dropped: a zero seed clears no NaN."""
        if any(self.counts):
            return True
        seeds_safely = bool(self._terms) or math.isfinite(self.value)
        is_needed = everyone_is_empty or batch_context.has_cross_rank_grad()
        return not self.is_filler and seeds_safely and is_needed

    def backward(self, seeds: Sequence[float]) -> None:
        """Backpropagate each term times its seed."""
        tensor = self._tensor
        if tensor.grad_fn is None:
            return
        if not self._terms or (all(self.counts) and are_equal(seeds)):
            self._run_backward([tensor], [torch.full_like(tensor, seeds[0])])
            return
        roots = []
        gradients = []
        for seed, term in zip(seeds, self._terms, strict=True):
            # From below the division, where a count of zero has made no NaN yet.
            output = autograd.output_of(term.edge)
            value = seed * term.factor / term.divisor if seed else 0.0
            roots.append(GradientEdge(*term.edge))
            gradients.append(torch.full(output.shape, value, dtype=output.dtype, device=output.device))
        self._run_backward(roots, gradients)

    def joint_part(self, seeds: Sequence[float]) -> float:
        """What this rank adds to the joint loss: NaN if that depends on a term whose value is not known."""
        if not any(seeds):
            return 0.0
        if are_equal(seeds):
            return seeds[0] * self.value
        if not term_values.is_available():  # An estimate serves a scheduler or a log better than NaN.
            return sum(seeds) / len(seeds) * self.value if math.isfinite(self.value) else 0.0
        part = 0.0
        remainder = self.value  # Constants, and the terms whose values are not known.
        seeds_of_unknown = []
        for seed, term in zip(seeds, self._terms, strict=True):
            if not seed:
                continue
            node, _ = term.edge
            output = term_values.value_of(node)
            if output is None:
                seeds_of_unknown.append(seed)
            else:
                part += seed * output * term.factor / term.divisor
                remainder -= output * term.factor / term.divisor
        if not all(self.counts):  # The remainder is NaN, or holds a filler's term.
            return math.nan if seeds_of_unknown else part
        if seeds_of_unknown and not are_equal(seeds_of_unknown):
            return math.nan
        return part + (seeds_of_unknown or seeds)[0] * remainder

    def _read_as_one_share(self, contexts: list[ShareContext], weight: Weight, is_sum: bool) -> float:
        """Read the terms unless the count is stated. Returns the count of a loss that has none."""
        self.context = context = contexts[0] if len(contexts) == 1 else batch_context.merge(contexts)
        self.is_filler = self.has_filler = context.is_filler
        if context.placement:
            if context.gathered_without_grad and not context.gathered_with_grad:
                raise PacelineError(f"This step follows a paceline.gather with no gradient. {GATHER_ADVICE}")
            self.assumes_equal_shares = not is_sum and _is_size_of_equal_share(weight, context)
        stated = _stated_count(weight, context) if weight is not None else None
        if self.is_filler or stated == 0:
            return 0.0
        self._require_gradient()
        if is_sum:
            return 1.0
        if stated is not None:
            return stated
        self._terms = autograd_terms.read(self._tensor)
        return 1.0

    def _read_by_share(self, contexts: list[ShareContext], needs_no_terms: bool) -> float:
        """Read a loss from several shares, some of them fillers on some ranks: their terms count nothing."""
        if needs_no_terms:
            raise PacelineError(_MIXED_FILLER)
        self._require_gradient()
        terms = autograd_terms.read(self._tensor, REDUCED_SHARES)
        labelled = set(itertools.chain.from_iterable(term.label or () for term in terms))
        untracked_shares = [context for context in contexts if context not in labelled]
        sources = [term.label or untracked_shares for term in terms if term.weight is not None]
        is_each_of_one_kind = all(len({share.filler_ranks for share in shares}) == 1 for shares in sources)
        if not is_each_of_one_kind or set(contexts) - set(itertools.chain(*sources)):
            raise PacelineError(_MIXED_FILLER)
        for term in terms:
            is_filler = term.weight is not None and (term.label or untracked_shares)[0].is_filler
            self._terms.append(term._replace(weight=0.0) if is_filler else term)
        self.context = ShareContext()
        self.is_filler = all(context.is_filler for context in contexts)
        self.has_filler = any(context.is_filler for context in contexts)
        return 1.0

    def _require_gradient(self) -> None:
        if self._tensor.grad_fn is None:
            raise ValueError("The loss has no gradient: was it computed under torch.no_grad(), or detached?")

    def _run_backward(
        self, roots: Sequence[torch.Tensor | GradientEdge], gradients: list[torch.Tensor]
    ) -> None:
        if self._scale:
            gradients = [self._scale(gradient).to(gradient.dtype) for gradient in gradients]
        autograd.run_backward(roots, gradients)


def are_equal(numbers: Sequence[float]) -> bool:
    """Whether numbers are equal but for rounding."""
    return len(numbers) == 1 or all(math.isclose(number, numbers[0], rel_tol=1e-6) for number in numbers)


def _is_size_of_equal_share(weight: Weight, context: ShareContext) -> bool:
    """Whether `weight` is the size that shares would have if they were equal, and not by length."""
    if context.may_span_batches or not isinstance(weight, Real):
        return False
    return weight == sum(filter(None, context.sizes)) / len(context.sizes)


def _stated_count(weight: Weight, context: ShareContext) -> float:
    """The count that `weight` states. A filler's is not looked at, since it may be NaN."""
    if isinstance(weight, str):
        if weight != "samples":
            raise ValueError(f'weight must be a number or "samples", not {weight!r}.')
        if context.samples is None:
            raise ValueError(
                'weight="samples" needs one loop over executor.batches that the loss is known to be from, '
                "and whose batches tell their size."
            )
        return float(context.samples)
    if context.is_filler:
        return 0.0
    if not isinstance(weight, Real) and not (isinstance(weight, torch.Tensor) and weight.numel() == 1):
        raise TypeError(f'weight must be one number or "samples", not {weight!r}.')
    count = float(weight.item() if isinstance(weight, torch.Tensor) else weight)
    if not 0 <= count < math.inf:
        raise ValueError(f"weight must be finite and not negative, but is {count}.")
    return count
