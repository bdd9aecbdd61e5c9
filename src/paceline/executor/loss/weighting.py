"""Turns the counts of all ranks and micro-batches into each loss's share of the joint loss."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from paceline.collectives.group import Group
from paceline.collectives.objects import gather_json
from paceline.errors import MismatchError, PacelineError
from paceline.executor.data import batch_context, row_order
from paceline.executor.loss.autograd_terms import Unreadable
from paceline.executor.loss.local_loss import Loss, are_equal

_ASK = "Pass the count that the whole loss is a mean over as weight=."
_OUT_OF_PROPORTION = (
    "accumulate cannot weight this loss exactly: its terms have other factors, or counts in other "
    "proportions, in some micro-batches or on some ranks. Use step alone on larger batches, or pass "
    f"cost=False to executor.batches if ranks have shares by length. Or: {_ASK}"
)
# What ranks tell each other before the backward pass. The step's own notes follow.
_TERMS, _ACCUMULATED, _HAD_FILLER, _FITS, _COUNT, _FACTOR, _NOTES = range(7)

Columns = list[tuple[float, ...]]  # For each field, every rank's value.
Rows = dict[int, list[float]]  # For each rank that counted anything, a value for each term.


class LossWeights(NamedTuple):
    shares: list[float]  # Of the last loss's terms.
    unit: float  # What turns accumulated gradients, which are seeded with their counts, into shares.
    is_empty: bool  # Whether no rank counted anything.
    source: int  # The first rank whose buffers have seen no filler.
    notes: Columns


class LossNormalizer:
    """The counts of the step under way. Accumulating needs no other rank: they may differ in how often."""

    def __init__(self, group: Group, is_sum: bool, notes: int) -> None:
        self._group, self._is_sum, self._is_vetted = group, is_sum, group.size == 1
        self._own = torch.zeros(_NOTES + notes, dtype=torch.float64)
        self._all, self._own_fields = self._own.repeat(group.size, 1), self._own.numpy()
        self.reset()

    def reset(self) -> None:
        self.is_accumulating, self._had_filler, self.accumulated_loss = False, False, 0.0
        self._counts: list[float] = []
        self._factors: list[float] = []
        self._numbers = 0.0, 0, 0, False
        self._placement: row_order.Placement | None = None
        self._assumes_equal_shares = False

    def accumulate(self, loss: Loss) -> list[float]:
        """Count a micro-batch, and return its seeds."""
        if not self._fits(loss):
            raise PacelineError(_OUT_OF_PROPORTION)
        shares = [loss.counts[0]] * len(loss.counts)
        self._add(loss)
        self.is_accumulating = True
        self.accumulated_loss += loss.part(shares)
        return shares

    def weigh(self, loss: Loss | None, notes: Sequence[float]) -> LossWeights:
        """Called by all ranks. The `notes` ride along, and come back from every rank."""
        fits = loss is None or not self.is_accumulating or self._fits(loss)
        if loss and fits:
            self._add(loss)
        first = (self._counts[0], self._factors[0]) if self._counts else (0, 0)
        self._own_fields[:] = len(self._counts), self.is_accumulating, self._had_filler, fits, *first, *notes
        self._group.exchange("the start of a step", self._all, self._own)
        fields = list(zip(*self._all.tolist(), strict=True))
        counts, factors = self._terms(fields)
        if self._assumes_equal_shares and len(set(fields[_COUNT])) == 1:
            raise PacelineError(
                "weight= is the size of an equal share on every rank, but ranks have shares by length, which "
                'differ in size. Pass weight="samples", or cost=False to executor.batches.'
            )
        if not self._is_vetted and len(counts) > 1:
            self._vet(list(counts))
        if not all(fields[_FITS]) or (
            any(fields[_ACCUMULATED]) and not _in_proportion(list(counts.values()))
        ):
            raise PacelineError(_OUT_OF_PROPORTION)
        if not _are_alike(list(factors.values())):
            names = self._group.names
            views = {
                names[r]: " + ".join(f"{factor:g} * mean" for factor in row) for r, row in factors.items()
            }
            raise MismatchError.between("The form of the loss", views, _ASK)
        totals = [1.0] if self._is_sum else [sum(column) for column in zip(*counts.values(), strict=True)]
        shares = loss.counts if loss else []
        if any(shares):
            shares = [count and count / total for count, total in zip(shares, totals, strict=True)]
        unit = 1 / totals[0] if counts and totals[0] else 0.0
        source = min(range(self._group.size), key=fields[_HAD_FILLER].__getitem__)
        return LossWeights(shares, unit, not counts, source, fields[_NOTES:])

    def _fits(self, loss: Loss) -> bool:
        if not any(loss.counts):
            return True
        factors = [self._factors or loss.factors, loss.factors]
        return _in_proportion([self._counts, loss.counts]) and _are_alike(factors)

    def _add(self, loss: Loss) -> None:
        self._had_filler |= loss.is_filler
        self._assumes_equal_shares |= loss.assumes_equal_shares
        if any(loss.counts):
            earlier = self._counts or [0.0] * len(loss.counts)
            self._counts = [old + new for old, new in zip(earlier, loss.counts, strict=True)]
            self._factors = loss.factors
            if not self._is_vetted:
                self._numbers = loss.numbers()
                self._placement = batch_context.placement() if batch_context.is_open() else None

    def _terms(self, fields: Columns) -> tuple[Rows, Rows]:
        """The counts and the factors. A second term takes a second exchange."""
        lengths = [int(length) for length in fields[_TERMS]]
        rows: list[Sequence[float]] = list(zip(fields[_COUNT], fields[_FACTOR], strict=True))
        if max(lengths) > 1:
            parts = self._own.new_empty(2 * sum(lengths)).split([2 * length for length in lengths])
            self._group.all_gather(parts, self._own.new_tensor(self._counts + self._factors))
            rows = [part.tolist() for part in parts]
        counted = [(rank, length) for rank, length in enumerate(lengths) if length]
        return {r: list(rows[r][:n]) for r, n in counted}, {r: list(rows[r][n:]) for r, n in counted}

    def _vet(self, ranks: list[int]) -> None:
        """Refuse numbers in the program that only look like counts. Later steps could mislead by chance."""
        everyones = self._own.new_empty(self._group.size, len(self._numbers))
        self._group.all_gather(everyones, self._own.new_tensor(self._numbers))
        divisors, summed, samples, is_loop = everyones[ranks].T.tolist()
        # A share of another size with the same terms shows that they are not one for each sample.
        if any(is_loop) and all(loop or own < 2 for loop, own in zip(is_loop, samples, strict=True)):
            raise Unreadable("it averages as many means as there are samples, which may or may not be theirs")
        divisor = divisors[0]
        if divisor and len(set(divisors)) == 1:
            dimensions = gather_json(self._group, self._placement and self._placement.dimensions)
            shares = [dimensions[rank] for rank in ranks]
            if all(shares):  # Shares by length differ in size, but may well hold equally many tokens.
                is_count = summed == divisors or row_order.is_total_length(shares, divisor)
                if batch_context.has_gathered():  # All ranks may count the joint batch's pairs.
                    is_count |= _may_be_count(divisor, summed[0], sum(samples), sum(samples))
            else:
                is_count = all(
                    _may_be_count(divisor, values, own, sum(samples))
                    for values, own in zip(summed, samples, strict=True)
                )
            if not is_count:
                raise Unreadable(
                    f"it divides a sum by {divisor:g} on every rank, which is not this rank's share of the "
                    "batch. Divide by len(x), not by the loader's batch size"
                )
        self._is_vetted = True


def _may_be_count(divisor: float, summed: float, samples: float, joint_samples: float) -> bool:
    """Whether so many samples explain the divisor of a sum. `samples` is 0 if it is not known."""
    if not samples:
        return divisor <= summed
    return divisor % samples == 0 and (divisor != joint_samples or divisor == summed)


def _are_alike(rows: Sequence[Sequence[float]]) -> bool:
    if all(row == rows[0] for row in rows):
        return True
    return len(set(map(len, rows))) == 1 and all(map(are_equal, zip(*rows, strict=True)))


def _in_proportion(rows: Sequence[Sequence[float]]) -> bool:
    """Whether the rows that count anything are multiples of each other, with no term left out."""
    rows = [row for row in rows if any(row)]
    return all(
        len(row) == len(rows[0])
        and all(row)
        and are_equal([a / b for a, b in zip(row, rows[0], strict=True)])
        for row in rows
    )
