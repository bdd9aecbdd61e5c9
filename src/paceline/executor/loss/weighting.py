"""Weights each rank's gradients, so that their sum over the ranks is the joint batch's gradient.

A loss is a mean over a *count*, such as its samples or tokens. If a rank's count is n, and all counts add up
to N, its weight is n / N. That is the *seed* of its backward pass: the gradient that the loss is given.

With `accumulate`, N is not known yet. Each micro-batch is seeded with its n, and `Step` multiplies the
accumulated gradients by 1 / N. A loss of several terms has a count for each. Accumulation requires those to
be in the same proportion in all micro-batches, so the first term's count stands for them all.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from paceline.collectives.group import Group
from paceline.collectives.objects import gather_json
from paceline.errors import MismatchError, PacelineError
from paceline.executor.data.by_length import row_order
from paceline.executor.data.share import ShareContext
from paceline.executor.loss.autograd_terms import UnreadableLossError
from paceline.executor.loss.local_loss import CountEvidence, Loss, are_equal

_WEIGHT_ADVICE = "Pass the count that the whole loss is a mean over as weight=."
_OUT_OF_PROPORTION = (
    "accumulate cannot weight this loss exactly: its terms have other factors, or counts in other "
    "proportions, in some micro-batches or on some ranks. Use step alone on larger batches, or pass "
    f"cost=False to executor.batches if ranks have shares by length. Or: {_WEIGHT_ADVICE}"
)

Column = tuple[float, ...]  # Every rank's value of one field.
Columns = list[Column]
TermsByRank = dict[int, list[float]]  # For each rank that counted anything, a value for each term.


class _Announced(NamedTuple):
    """What ranks tell each other before the backward pass. The caller's summaries follow these fields."""

    terms: Column
    is_accumulating: Column
    had_filler: Column
    is_in_proportion: Column  # Whether the last loss fits the accumulated ones.
    first_count: Column
    first_factor: Column


_FIELDS = len(_Announced._fields)


class LossWeights(NamedTuple):
    """How this rank's losses enter the joint loss."""

    seeds: list[float]  # The seeds of the last loss's terms: this rank's fraction of each one's count.
    accumulated_scale: float  # Multiplies accumulated gradients, which were seeded with their counts.
    is_empty: bool  # Whether no rank counted anything.
    buffer_source: int  # The first rank whose buffers have seen no filler.
    summaries: Columns


class LossNormalizer:
    """The counts of the step under way. Accumulating needs no other rank: they may differ in how often.

    Args:
        is_sum: Whether the ranks' losses are added up, and not averaged.
        summaries: How many numbers of the caller's travel with the counts, which saves it an exchange.

    Attributes:
        is_accumulating: Whether a micro-batch has been accumulated since the last `reset`.
        accumulated_loss: The sum of those micro-batches' losses, each times its count.
    """

    def __init__(self, group: Group, is_sum: bool, summaries: int) -> None:
        self._group = group
        self._is_sum = is_sum
        self._counts_are_checked = group.size == 1
        self._own = torch.zeros(_FIELDS + summaries, dtype=torch.float64)
        self._own_array = self._own.numpy()
        self._all = self._own.repeat(group.size, 1)
        self._evidence = CountEvidence()
        self._context = ShareContext()  # Of the loss that the evidence is from.
        self.reset()

    def reset(self) -> None:
        """Begin the next step."""
        self.is_accumulating = False
        self.accumulated_loss = 0.0
        self._counts: list[float] = []
        self._factors: list[float] = []
        self._had_filler = False
        self._assumes_equal_shares = False

    def accumulate(self, loss: Loss) -> list[float]:
        """Count a micro-batch, and return its seeds."""
        if not self._is_in_proportion(loss):
            raise PacelineError(_OUT_OF_PROPORTION)
        seeds = [loss.counts[0]] * len(loss.counts)
        self._add(loss)
        self.is_accumulating = True
        self.accumulated_loss += loss.joint_part(seeds)
        return seeds

    def compute_weights(self, loss: Loss | None, summaries: Sequence[float]) -> LossWeights:
        """All-gather the counts, and compute this rank's weights from their total. All ranks call it.

        Args:
            loss: The step's last loss, or None if all were accumulated.
            summaries: Numbers of the caller's. Every rank's come back in the result.
        """
        is_in_proportion = loss is None or not self.is_accumulating or self._is_in_proportion(loss)
        if loss and is_in_proportion:
            self._add(loss)
        announced, all_summaries = self._announce(is_in_proportion, summaries)
        counts, factors = self._gather_terms(announced)
        self._check(announced, counts, factors)
        totals = [1.0] if self._is_sum else [sum(column) for column in zip(*counts.values(), strict=True)]
        seeds = loss.counts if loss else []
        if any(seeds):
            seeds = [count / total if count else 0.0 for count, total in zip(seeds, totals, strict=True)]
        return LossWeights(
            seeds=seeds,
            accumulated_scale=1 / totals[0] if counts and totals[0] else 0.0,
            is_empty=not counts,
            buffer_source=announced.had_filler.index(min(announced.had_filler)),
            summaries=all_summaries,
        )

    def _is_in_proportion(self, loss: Loss) -> bool:
        """Whether one factor can weight this loss together with the accumulated ones."""
        if not any(loss.counts):
            return True
        factors = [self._factors or loss.factors, loss.factors]
        return _are_in_proportion([self._counts, loss.counts]) and _are_alike(factors)

    def _add(self, loss: Loss) -> None:
        self._had_filler |= loss.has_filler
        self._assumes_equal_shares |= loss.assumes_equal_shares
        if any(loss.counts):
            earlier = self._counts or [0.0] * len(loss.counts)
            self._counts = [old + new for old, new in zip(earlier, loss.counts, strict=True)]
            self._factors = loss.factors
            if not self._counts_are_checked:
                self._evidence = loss.count_evidence()
                self._context = loss.context

    def _announce(self, is_in_proportion: bool, summaries: Sequence[float]) -> tuple[_Announced, Columns]:
        """The step's first exchange, which is its only one for a loss of one term."""
        first_term = (self._counts[0], self._factors[0]) if self._counts else (0, 0)
        flags = (self.is_accumulating, self._had_filler, is_in_proportion)
        self._own_array[:] = (len(self._counts), *flags, *first_term, *summaries)
        self._group.exchange("the start of a step", self._all, self._own)
        columns = list(zip(*self._all.tolist(), strict=True))
        return _Announced(*columns[:_FIELDS]), columns[_FIELDS:]

    def _gather_terms(self, announced: _Announced) -> tuple[TermsByRank, TermsByRank]:
        """The counts and the factors. A second term takes a second exchange."""
        lengths = [int(length) for length in announced.terms]
        rows: list[Sequence[float]] = list(zip(announced.first_count, announced.first_factor, strict=True))
        if max(lengths) > 1:
            parts = self._own.new_empty(2 * sum(lengths)).split([2 * length for length in lengths])
            self._group.all_gather(parts, self._own.new_tensor(self._counts + self._factors))
            rows = [part.tolist() for part in parts]
        counts = {}
        factors = {}
        for rank, length in enumerate(lengths):
            if length:
                counts[rank] = list(rows[rank][:length])
                factors[rank] = list(rows[rank][length:])
        return counts, factors

    def _check(self, announced: _Announced, counts: TermsByRank, factors: TermsByRank) -> None:
        """Raise on all ranks if their losses cannot be weighted exactly."""
        if self._assumes_equal_shares and len(set(announced.first_count)) == 1:
            raise PacelineError(
                "weight= is the size of an equal share on every rank, but ranks have shares by length, which "
                'differ in size. Pass weight="samples", or cost=False to executor.batches.'
            )
        if not self._counts_are_checked and len(counts) > 1:
            self._refuse_false_counts(list(counts))
            self._counts_are_checked = True  # Later steps could mislead by chance.
        if not all(announced.is_in_proportion):
            raise PacelineError(_OUT_OF_PROPORTION)
        if any(announced.is_accumulating) and not _are_in_proportion(list(counts.values())):
            raise PacelineError(_OUT_OF_PROPORTION)
        if not _are_alike(list(factors.values())):
            views = {
                self._group.global_ranks[rank]: " + ".join(f"{factor:g} * mean" for factor in row)
                for rank, row in factors.items()
            }
            raise MismatchError.between("The form of the loss", views, _WEIGHT_ADVICE)

    def _refuse_false_counts(self, ranks: list[int]) -> None:
        """Refuse numbers in the program that only look like counts, judging by the ranks that counted any."""
        gathered = self._own.new_empty(self._group.size, len(self._evidence))
        self._group.all_gather(gathered, self._own.new_tensor(self._evidence))
        evidence = [CountEvidence(*row) for row in gathered[ranks].tolist()]
        # A share of another size with the same terms shows that they are not one for each sample.
        may_be_per_sample = all(each.has_term_per_sample or each.samples < 2 for each in evidence)
        if may_be_per_sample and any(each.has_term_per_sample for each in evidence):
            raise UnreadableLossError(
                "it averages as many means as there are samples, which may or may not be theirs"
            )
        divisor = evidence[0].divisor
        is_common = divisor and all(each.divisor == divisor for each in evidence)
        if is_common and not self._explains(divisor, evidence, ranks):
            raise UnreadableLossError(
                f"it divides a sum by {divisor:g} on every rank, which is not this rank's share of the "
                "batch. Divide by len(x), not by the loader's batch size"
            )

    def _explains(self, divisor: float, evidence: list[CountEvidence], ranks: list[int]) -> bool:
        """Whether the ranks' shares explain a divisor that all of them have. Called by all ranks."""
        context = self._context
        placement = None if context.may_span_batches else context.placement
        dimensions = gather_json(self._group, placement and placement.dimensions)
        shares = [dimensions[rank] for rank in ranks]
        joint_samples = sum(each.samples for each in evidence)
        if not all(shares):
            return all(_may_be_count(divisor, each.summed, each.samples, joint_samples) for each in evidence)
        # Shares by length differ in size, but may well hold equally many tokens.
        if all(each.summed == divisor for each in evidence) or row_order.is_total_length(shares, divisor):
            return True
        # After `gather`, all ranks may count the joint batch's pairs.
        return context.gathered_with_grad and _may_be_count(
            divisor, evidence[0].summed, joint_samples, joint_samples
        )


def _may_be_count(divisor: float, summed: float, samples: float, joint_samples: float) -> bool:
    """Whether so many samples explain the divisor of a sum. `samples` is 0 if it is not known."""
    if not samples:
        return divisor <= summed
    return divisor % samples == 0 and (divisor != joint_samples or divisor == summed)


def _are_alike(rows: Sequence[Sequence[float]]) -> bool:
    """Whether the rows are equal but for rounding."""
    if all(row == rows[0] for row in rows):
        return True
    return len(set(map(len, rows))) == 1 and all(map(are_equal, zip(*rows, strict=True)))


def _are_in_proportion(rows: Sequence[Sequence[float]]) -> bool:
    """Whether the rows that count anything are multiples of each other, with no term left out."""
    rows = [row for row in rows if any(row)]
    for row in rows:
        if len(row) != len(rows[0]) or not all(row):
            return False
        if not are_equal([own / first for own, first in zip(row, rows[0], strict=True)]):
            return False
    return True
