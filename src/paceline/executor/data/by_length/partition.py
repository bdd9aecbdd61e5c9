"""Partitions a joint batch by its samples' lengths, so that the costliest share costs as little as it can."""

import math
from bisect import bisect_right, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from paceline.executor.data.split_batch import MIN_SAMPLES, in_order

# What a padding token costs, next to a real one. The backward products leave padding out, which would make it
# 0.4; but ranks also wait for each other after the forward pass, whose work is all padded tokens.
PADDING_COST = 0.6
MIN_GAIN = 1.02  # For less, samples are not worth moving.

_TOLERANCE = 1.001  # Costs within this factor count as equal.
_MAX_REFINED = 16  # Samples in an average share. With more, contiguous shares are balanced well enough.
_MAX_TRADES = 16

Shares = list[list[int]]  # For each rank, positions in a list of samples.

# These are plain tuples, since a batch makes thousands.
_Summary = tuple[int, float, float]  # Of a share: its samples, their longest length and their total length.
_Move = tuple[float, int | None, int | None]  # The cost after it, the sample given, and the sample taken.


@dataclass(frozen=True)
class _CostModel:
    """What a share costs, and the limits on its size."""

    padding_cost: float
    min_samples: int
    max_padded: float

    def cost(self, samples: int, longest: float, total: float) -> float:
        """What such a share costs: infinity if it takes too much memory."""
        padded = samples * longest
        return total + self.padding_cost * (padded - total) if padded <= self.max_padded else math.inf

    def cost_of(self, lengths: Sequence[float], share: Sequence[int]) -> float:
        """The cost of the share that has the samples at these positions."""
        own = [lengths[position] for position in share]
        return self.cost(len(own), max(own), sum(own))


def by_length(lengths: Sequence[float], ranks: int, is_padded: bool = True) -> Shares | None:
    """Each rank's positions in the batch, ascending; or None if shares in order are about as good.

    No share has a single sample unless a share in order would. None is padded to more than the largest share
    in order would be if it held the longest sample. Shares are never all of one size, so a count that is the
    same on all ranks, of fetched rows or in a loss's divisor, is not one of samples.
    """
    count = len(lengths)
    if count <= ranks or are_alike(lengths):
        return None
    model = _CostModel(
        padding_cost=PADDING_COST if is_padded else 0.0,
        min_samples=min(MIN_SAMPLES, count // ranks),
        max_padded=math.ceil(count / ranks) * max(lengths) if is_padded else math.inf,
    )
    positions = sorted(range(count), key=lengths.__getitem__, reverse=True)
    descending = [lengths[position] for position in positions]
    shares = _contiguous(descending, ranks, model)
    if count <= _MAX_REFINED * ranks:
        refined = [list(share) for share in shares]
        _refine(descending, refined, model)
        if not _are_of_one_size(refined):
            shares = refined
    if _are_of_one_size(shares):
        return None
    cost = max(model.cost_of(descending, share) for share in shares)
    if cost * MIN_GAIN >= max(model.cost_of(lengths, share) for share in in_order(count, ranks)):
        return None
    return [sorted(positions[index] for index in share) for share in shares]


def are_alike(lengths: Sequence[float]) -> bool:
    """Whether lengths are too close for any partition to gain."""
    return max(lengths) <= MIN_GAIN * min(lengths)


def _are_of_one_size(shares: Shares) -> bool:
    return len(set(map(len, shares))) == 1


def _contiguous(descending: list[float], ranks: int, model: _CostModel) -> Shares:
    """The best partition into runs of the sorted lengths, by bisection on the largest cost."""
    count = len(descending)
    totals = [0.0, *accumulate(descending)]

    def cost(start: int, stop: int) -> float:
        return model.cost(stop - start, descending[start], totals[stop] - totals[start])

    def edges_within(limit: float) -> list[int] | None:
        """The bounds of runs that each cost at most `limit`, if there are any."""
        edges = [0]
        for later_ranks in reversed(range(ranks)):
            stops = range(edges[-1] + model.min_samples, count - later_ranks * model.min_samples + 1)
            fitting = bisect_right(stops, limit, key=lambda stop: cost(edges[-1], stop))
            if not fitting:
                return None
            edges.append(stops[fitting - 1])
        return edges if edges[-1] == count else None

    best = [share.start for share in in_order(count, ranks)] + [count]
    low = totals[-1] / ranks
    while (high := max(cost(*run) for run in pairwise(best))) > low * _TOLERANCE:
        middle = (low + high) / 2
        edges = edges_within(middle)
        if edges:
            best = edges
        else:
            low = middle
    return [list(range(*run)) for run in pairwise(best)]


def _refine(descending: list[float], shares: Shares, model: _CostModel) -> None:
    """Move or swap samples between the costliest share and another, while that lowers the larger cost."""
    costs = [model.cost_of(descending, share) for share in shares]
    for _ in range(_MAX_TRADES):
        worst = costs.index(max(costs))
        for other in sorted(range(len(shares)), key=costs.__getitem__)[:-1]:
            trades = _trades(descending, shares[worst], shares[other], model)
            cost, given, taken = min(trades, key=lambda trade: trade[0])
            if cost * _TOLERANCE < costs[worst]:
                break
        else:
            return
        for index, source, target in ((given, worst, other), (taken, other, worst)):
            if index is not None:
                shares[source].remove(index)
                insort(shares[target], index)
        for rank in (worst, other):
            costs[rank] = model.cost_of(descending, shares[rank])


def _trades(
    descending: list[float], worst: list[int], other: list[int], model: _CostModel
) -> Iterator[_Move]:
    """The larger of two shares' costs after each trade, with the sample that `worst` gives and takes."""

    def cost(rest: _Summary, added: int | None) -> float:
        samples, longest, total = rest
        if added is None:
            return model.cost(*rest) if samples >= model.min_samples else math.inf
        return model.cost(samples + 1, max(longest, descending[added]), total + descending[added])

    theirs = list(_removals(descending, other))
    for given, own_rest in _removals(descending, worst):
        for taken, their_rest in theirs:
            yield max(cost(own_rest, taken), cost(their_rest, given)), given, taken


def _removals(descending: list[float], share: list[int]) -> Iterator[tuple[int | None, _Summary]]:
    """No sample and then each one, with the summary of what is left without it."""
    own = [descending[index] for index in share]
    total = sum(own)
    longest = own[0]
    second_longest = max(own[1:], default=0.0)
    yield None, (len(own), longest, total)
    for index, length in zip(share, own, strict=True):
        yield index, (len(own) - 1, second_longest if index == share[0] else longest, total - length)
