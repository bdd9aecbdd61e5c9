"""The joint batches' indices. Every rank draws them from the loader's sampler, and ranks compare them.

Where they differ, the sampler either shuffles with a generator of each rank's own, and rank 0's indices are
as good as one process's, or it gives each rank a part of the data, and rank 0's would lose the rest.
"""

import itertools
import pickle
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader

from paceline.collectives.group import Group
from paceline.collectives.objects import IntAllGather, broadcast_object, gather_json
from paceline.errors import MismatchError
from paceline.executor.data import split_batch
from paceline.executor.data.share import Share
from paceline.rng import STREAMS
from paceline.util.callsite import caller

_WHOLE_DATA_SAMPLERS = (data.RandomSampler, data.SequentialSampler, data.WeightedRandomSampler)
# These never look at how training goes, so their indices can be read, and compared, well ahead.
_STATIC_SAMPLERS = (*_WHOLE_DATA_SAMPLERS, data.SubsetRandomSampler)
_BATCHES_AHEAD = 256
_MAX_BATCHES_AT_ONCE = 1 << 20
_PASS_TOLERANCE = 0.25  # A pass may drop or repeat this part of the data set. A shard lacks half or more.


def can_draw_all_at_once(loader: DataLoader) -> bool:
    """Whether all of a loader's indices can be drawn before its first batch."""
    try:
        return len(loader) < _MAX_BATCHES_AT_ONCE
    except TypeError:
        return False


def begin(loader: DataLoader, seeds_workers: bool) -> Iterator[Any]:
    """An iterator of the loader's lists of indices. It has drawn what `iter(loader)` would have."""
    assert loader.batch_sampler is not None
    batches = iter(loader.batch_sampler)
    if seeds_workers:
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    first = list(itertools.islice(batches, 1 if loader.num_workers else 0))
    return itertools.chain(first, batches)


def shares(
    loader: DataLoader, batches: Iterator[Any], group: Group, is_async: bool, all_at_once: bool
) -> Iterator[Share]:
    """This rank's part of each of rank 0's lists of indices. Called by all ranks.

    Args:
        batches: This rank's lists, as `begin` gives them.
        is_async: Whether ranks must not wait for each other. They then compare only the first batches.
        all_at_once: Whether to draw and compare all indices first, so that only the first share needs the
            other ranks and the common random streams.

    Raises:
        MismatchError: The sampler may give each rank its own part of the data.
    """
    digests = IntAllGather(group, "the next batches' indices")
    sampler_rank = _rank_of_sampler(loader)  # A shard of repeated samples can be the same on all ranks.
    for turn, count in enumerate(_counts_ahead(loader, is_async, all_at_once)):
        with STREAMS.common():
            coming = list(itertools.islice(batches, count))
        is_last = len(coming) < count
        compares = turn == 0 or not is_async
        if compares and len(set(digests.exchange(_digest((coming, is_last, sampler_rank))))) > 1:
            if turn == 0 and _inner_sampler(loader) not in _WHOLE_DATA_SAMPLERS:
                coming = _whole_pass(loader, coming, batches, group)
                is_last = True
            elif is_async:  # There is no later chance.
                with STREAMS.common():
                    coming += batches
                is_last = True
            coming, is_last = broadcast_object((coming, is_last))
        for indices in coming:
            split = split_batch.split(len(indices), group.rank, group.size)
            yield Share(indices[split.part], split.context())
        if is_last:
            return


def _counts_ahead(loader: DataLoader, is_async: bool, all_at_once: bool) -> Iterator[int]:
    """How many batches to draw for each comparison."""
    if all_at_once or is_async:
        return itertools.repeat(_MAX_BATCHES_AT_ONCE if all_at_once else _BATCHES_AHEAD)
    if _inner_sampler(loader) not in _STATIC_SAMPLERS or hasattr(loader, "state_dict"):
        return itertools.repeat(1)
    if loader.generator is None:
        return itertools.repeat(_BATCHES_AHEAD)
    # A sampler draws from the generator again at its end, which a loop that breaks must not reach.
    full, rest = divmod(max(len(loader) - 1, 0), _BATCHES_AHEAD)
    return itertools.chain([_BATCHES_AHEAD] * full, [rest] if rest else [], itertools.repeat(1))


def _inner_sampler(loader: DataLoader) -> type | None:
    """The class of the sampler whose indices PyTorch's own batch sampler groups."""
    sampler = loader.batch_sampler
    return type(sampler.sampler) if type(sampler) is BatchSampler else None


def _rank_of_sampler(loader: DataLoader) -> int | None:
    """The rank that a sampler says it is for."""
    samplers = (loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None))
    ranks = (getattr(sampler, "rank", None) for sampler in samplers)
    return next((rank for rank in ranks if isinstance(rank, int)), None)


def _whole_pass(loader: DataLoader, first: list[Any], rest: Iterator[Any], group: Group) -> list[Any]:
    """All batches of a sampler that differs between ranks, provided that rank 0's lose no data.

    They do not if every rank has the same samples in another order, or about as many as the data set.
    """
    dataset: Any = loader.dataset
    length = len(dataset) if hasattr(dataset, "__len__") else 0
    limit = (1 + _PASS_TOLERANCE) * length
    drawn = list(first)
    count = sum(map(len, drawn))
    with STREAMS.common():
        while count <= limit and (indices := next(rest, None)) is not None:
            drawn.append(indices)
            count += len(indices)
    samples = Counter(str(index) for indices in drawn for index in indices)
    beginning = ", ".join(map(str, drawn[0][:4])) if drawn else ""
    own = [count, _digest((sorted(samples.items()), _rank_of_sampler(loader))), beginning]
    counts, contents, beginnings = zip(*gather_json(group, own), strict=True)
    covers_data = len(set(contents)) == 1 or min(counts) >= (1 - _PASS_TOLERANCE) * length
    keeps_position = hasattr(loader, "state_dict")  # Which would be the pass's end from now on.
    if covers_data and max(counts) <= limit and not keeps_position:
        return drawn
    views = (
        f"{'more than ' * (count > limit)}{min(count, int(limit))} of {length} samples: {beginning}, ..."
        for count, beginning in zip(counts, beginnings, strict=True)
    )
    advice = (
        f"The loop at {caller()} shares out each batch itself, so it needs the sampler of one process. If "
        "this one shuffles or splits at random, seed it. If it takes a part of the data by rank, use one "
        "that does not, or pass sharded=True: its batch size is then that of one rank."
    )
    raise MismatchError.between("The sampler", dict(zip(group.global_ranks, views, strict=True)), advice)


def _digest(value: Any) -> int:
    return xxhash.xxh3_64_intdigest(pickle.dumps(value)) >> 1
