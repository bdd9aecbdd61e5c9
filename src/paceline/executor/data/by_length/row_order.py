"""Which sample each of a tensor's rows belongs to, so that joined rows can take the joint batch's order.

The answer depends only on how many rows each rank has, so tensors with equal row counts stay aligned.
"""

import itertools
from collections.abc import Iterator

import torch

from paceline.collectives.group import Group
from paceline.collectives.objects import gather_json
from paceline.executor.data.share import Placement

_OFFSETS = (0, -1, 1, -2, 2)  # Shifted labels have a token less, and special tokens add one or two.

Dimensions = list[list[dict[str, int]]]  # By rank and sample: the sample's lengths by name.
RowCounts = list[list[int]]  # By rank and sample.


def joint_order(group: Group, placement: Placement, rows: list[int]) -> torch.Tensor | None:
    """The index that sorts the ranks' joined rows by sample, or None if their counts do not tell the samples.

    Called by all ranks, with every rank's number of rows.
    """
    positions = list(itertools.chain(*placement.shares))
    rows_per_sample = rows[0] // len(placement.shares[0])
    counts: list[int] | None = [rows_per_sample] * len(positions)
    if rows != [rows_per_sample * len(share) for share in placement.shares]:
        counts = _by_dimension(gather_json(group, placement.dimensions), rows)
    if counts is None:
        return None
    return torch.tensor(positions).repeat_interleave(torch.tensor(counts)).argsort(stable=True)


def is_total_length(shares: Dimensions, count: float) -> bool:
    """Whether one of the samples' lengths adds up to `count` in every share, as their tokens or nodes may."""
    candidates = itertools.chain.from_iterable(_row_counts(shares))
    return any(set(map(sum, counts)) == {count} for counts in candidates)


def _by_dimension(shares: Dimensions, rows: list[int]) -> list[int] | None:
    """Each sample's rows, unless none of its lengths explains the ranks' rows, or two do equally well."""
    for options in _row_counts(shares):
        fitting = {tuple(itertools.chain(*counts)) for counts in options if list(map(sum, counts)) == rows}
        if fitting:
            return list(fitting.pop()) if len(fitting) == 1 else None
    return None


def _row_counts(shares: Dimensions) -> Iterator[list[RowCounts]]:
    """The rows that samples may have: for each kind of guess, likeliest first, one guess for each name.

    A sample has as many as one of its lengths, as it is or padded to the longest of its share.
    """
    names = [name for name in shares[0][0] if all(name in sample for share in shares for sample in share)]
    real = [[[sample[name] for sample in share] for share in shares] for name in names]
    padded = [[[max(share)] * len(share) for share in lengths] for lengths in real]
    for offset, options in itertools.product(_OFFSETS, (real, padded)):
        yield [[[max(0, length + offset) for length in share] for share in lengths] for lengths in options]
