"""Turns the counts of all ranks and micro-batches into each loss's share of the joint loss."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from paceline.collectives.group import Group
from paceline.errors import MismatchError, PacelineError
from paceline.executor.losses import Loss, are_equal

_ASK = "Pass the count that the whole loss is a mean over as weight=."
_OUT_OF_PROPORTION = (
    "accumulate cannot weight this loss exactly: its terms are means over counts whose proportions differ "
    f"between micro-batches or ranks. Use step alone on larger batches. Or: {_ASK}"
)
_SETTINGS, _TERMS, _ACCUMULATED, _HAD_FILLER, _IN_PROPORTION, _COUNT, _FACTOR, _FIELDS = range(8)


class Weighing(NamedTuple):
    shares: list[float]  # Of the last loss's terms.
    unit: float  # What turns accumulated gradients, which are seeded with their counts, into shares.
    is_empty: bool  # Whether no rank counted anything.
    source: int  # The first rank whose buffers have seen no filler.
    settings_agree: bool


class Scales:
    """The counts of the step under way. Accumulating needs no other rank: they may differ in how often."""

    def __init__(self, group: Group, is_sum: bool) -> None:
        self._group, self._is_sum = group, is_sum
        self._own, self._all = (
            torch.zeros(_FIELDS, dtype=torch.float64),
            torch.zeros(group.size, _FIELDS, dtype=torch.float64),
        )
        self._own_fields = self._own.numpy()
        self.reset()

    def reset(self) -> None:
        self.is_accumulating, self._had_filler, self.accumulated_loss = False, False, 0.0
        self._counts: list[float] = []
        self._factors: list[float] = []

    def accumulate(self, loss: Loss) -> list[float]:
        """Count a micro-batch, and return its seeds."""
        if not _in_proportion([self._counts, loss.counts]):
            raise PacelineError(_OUT_OF_PROPORTION)
        shares = [loss.counts[0]] * len(loss.counts)
        self._add(loss)
        self.is_accumulating = True
        self.accumulated_loss += loss.part(shares)
        return shares

    def weigh(self, loss: Loss | None, settings: int) -> Weighing:
        """Called by all ranks, with a digest of the `settings` on which they should agree."""
        last = loss.counts if loss else []
        fits = not self.is_accumulating or _in_proportion([self._counts, last])
        if loss and fits:
            self._add(loss)
        first = (self._counts[0], self._factors[0]) if self._counts else (0, 0)
        self._own_fields[:] = (
            settings,
            len(self._counts),
            self.is_accumulating,
            self._had_filler,
            fits,
            *first,
        )
        self._group.all_gather(self._all, self._own)
        fields = list(zip(*self._all.tolist(), strict=True))
        counts, factors = self._terms(fields)
        if not all(fields[_IN_PROPORTION]) or (
            any(fields[_ACCUMULATED]) and not _in_proportion(list(counts.values()))
        ):
            raise PacelineError(_OUT_OF_PROPORTION)
        self._compare(factors)
        totals = [1.0] if self._is_sum else [sum(column) for column in zip(*counts.values(), strict=True)]
        shares = (
            [count and count / total for count, total in zip(last, totals, strict=True)]
            if any(last)
            else last
        )
        unit = 1 / totals[0] if counts and totals[0] else 0.0
        source = min(range(self._group.size), key=fields[_HAD_FILLER].__getitem__)
        return Weighing(shares, unit, not counts, source, len(set(fields[_SETTINGS])) == 1)

    def _add(self, loss: Loss) -> None:
        self._had_filler |= loss.is_filler
        if any(loss.counts):
            earlier = self._counts or [0.0] * len(loss.counts)
            self._counts = [old + new for old, new in zip(earlier, loss.counts, strict=True)]
            self._factors = loss.factors

    def _terms(
        self, fields: list[tuple[float, ...]]
    ) -> tuple[dict[int, list[float]], dict[int, list[float]]]:
        """The counts and factors of the ranks that counted anything. A second term takes a second exchange."""
        lengths = [int(length) for length in fields[_TERMS]]
        rows = list(zip(fields[_COUNT], fields[_FACTOR], strict=True))
        if max(lengths) > 1:
            parts = torch.empty(2 * sum(lengths), dtype=torch.float64).split(
                [2 * length for length in lengths]
            )
            self._group.all_gather(parts, torch.tensor(self._counts + self._factors, dtype=torch.float64))
            rows = [part.tolist() for part in parts]
        counted = [(rank, length) for rank, length in enumerate(lengths) if length]
        return {r: list(rows[r][:n]) for r, n in counted}, {r: list(rows[r][n:]) for r, n in counted}

    def _compare(self, factors: dict[int, list[float]]) -> None:
        rows = list(factors.values())
        if all(row == rows[0] for row in rows) or (
            len(set(map(len, rows))) == 1 and all(map(are_equal, zip(*rows, strict=True)))
        ):
            return
        views = {
            self._group.names[rank]: " + ".join(f"{factor:g} * mean" for factor in row)
            for rank, row in factors.items()
        }
        raise MismatchError.between("The form of the loss", views, _ASK)


def _in_proportion(rows: Sequence[Sequence[float]]) -> bool:
    """Whether the rows that count anything are multiples of each other, with no term left out."""
    rows = [row for row in rows if any(row)]
    return all(
        len(row) == len(rows[0])
        and all(row)
        and are_equal([a / b for a, b in zip(row, rows[0], strict=True)])
        for row in rows
    )
