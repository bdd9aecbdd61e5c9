"""The partition of a batch by length, against brute force."""

import itertools
import math
import random
import statistics

import pytest

from paceline.executor.data.by_length import partition
from paceline.executor.data.split_batch import in_order


def padded(lengths, share):
    return len(share) * max(lengths[position] for position in share)


def largest_cost(lengths, shares, weight):
    return max(weight * padded(lengths, s) + (1 - weight) * sum(lengths[p] for p in s) for s in shares)


def is_allowed(lengths, shares, weight):
    count, ranks = len(lengths), len(shares)
    limit = math.ceil(count / ranks) * max(lengths) if weight else math.inf
    if len(set(map(len, shares))) == 1 and shares != list(map(list, in_order(count, ranks))):
        return False
    return all(len(s) >= min(2, count // ranks) and padded(lengths, s) <= limit for s in shares)


def every_partition(count, ranks):
    for owners in itertools.product(range(ranks), repeat=count - 1):
        yield [[p for p, owner in enumerate((0, *owners)) if owner == rank] for rank in range(ranks)]


def every_contiguous_partition(lengths, ranks):
    descending = sorted(range(len(lengths)), key=lambda position: -lengths[position])
    for edges in itertools.combinations(range(1, len(lengths)), ranks - 1):
        yield [descending[start:stop] for start, stop in itertools.pairwise((0, *edges, None))]


@pytest.mark.parametrize("is_padded", [True, False])
def test_it_is_no_worse_than_any_contiguous_partition_and_near_the_best_of_all(is_padded):
    draw, weight, excess = random.Random(0), partition.PADDING_COST * is_padded, []
    for _ in range(150):
        ranks = draw.randint(2, 4)
        count = draw.randint(ranks + 1, 13 - 3 * ranks // 2)
        lengths = [min(128, int(draw.expovariate(1 / draw.choice([2, 50])))) for _ in range(count)]
        shares = partition.by_length(lengths, ranks, is_padded)
        assert not shares or len(set(map(len, shares))) > 1
        slack = 1.002 if shares else 1.002 * partition.MIN_GAIN
        shares = shares or [list(share) for share in in_order(count, ranks)]
        assert sorted(itertools.chain(*shares)) == list(range(count))
        assert shares == [sorted(share) for share in shares] and is_allowed(lengths, shares, weight)
        cost = largest_cost(lengths, shares, weight)
        contiguous, best = (
            min(
                (largest_cost(lengths, each, weight) for each in every if is_allowed(lengths, each, weight)),
                default=math.inf,
            )
            for every in (every_contiguous_partition(lengths, ranks), every_partition(count, ranks))
        )
        assert cost <= min(slack * contiguous, largest_cost(lengths, in_order(count, ranks), weight)), lengths
        excess.append(cost / best if best else 1)
    assert statistics.mean(excess) < 1.01 and max(excess) < 1.2


@pytest.mark.parametrize("lengths", [[5] * 8, [0] * 8, [1000, 1001, 1005, 1002], [9, 1], [9, 2, 9, 2]])
def test_shares_stay_in_order_where_nothing_is_gained(lengths):
    assert partition.by_length(lengths, 2, is_padded=len(set(lengths)) != 2) is None


@pytest.mark.parametrize("ranks", [2, 7, 64])
def test_thousands_of_samples_are_balanced(ranks):
    draw = random.Random(0)
    lengths = [draw.uniform(20, 100) for _ in range(4000)]
    costs = [largest_cost(lengths, [s], partition.PADDING_COST) for s in partition.by_length(lengths, ranks)]
    assert max(costs) < 1.03 * statistics.mean(costs)
