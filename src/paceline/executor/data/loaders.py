"""Shares of a `DataLoader` over a map-style data set: each rank loads and collates only its own samples."""

import pickle
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from paceline._torch.training.dataloader import copy_loader
from paceline.collectives.group import Group
from paceline.collectives.objects import IntAllGather, agree_on_items, broadcast_object
from paceline.executor.data import split_batch
from paceline.executor.data.share import Share, ShareContext, local_share
from paceline.rng import STREAMS

Collate = Callable[[Any], Any]

# These never look at how training goes, so their indices can be read, and compared, well ahead.
_STATIC_SAMPLERS = (
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)
_BATCHES_AHEAD = 256
_MAX_BATCHES_AT_ONCE = 1 << 20

# The copies of loaders with persistent workers, which are kept from epoch to epoch.
_persistent: "weakref.WeakKeyDictionary[DataLoader, DataLoader]" = weakref.WeakKeyDictionary()


def has_indices(loader: Any) -> bool:
    """Whether this is a `DataLoader` whose batches are lists of indices before they are loaded."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and loader.batch_sampler is not None
        and not isinstance(loader.dataset, data.IterableDataset)
    )


def distributed_sampler(loader: Any) -> DistributedSampler | None:
    """A loader's `DistributedSampler`, if it has one."""
    for owner in (getattr(loader, "batch_sampler", None), loader):
        sampler = getattr(owner, "sampler", None)
        if isinstance(sampler, DistributedSampler):
            return sampler
    return None


def can_draw_all_at_once(loader: DataLoader) -> bool:
    """Whether all the indices of a loader that `has_indices` can be drawn before its first batch."""
    try:
        return len(loader) < _MAX_BATCHES_AT_ONCE
    except TypeError:
        return False


def split_shares(
    loader: DataLoader,
    group: Group,
    is_async: bool,
    collate: Collate | None = None,
    all_at_once: bool = False,
) -> Iterator[Share]:
    """This rank's share of each of rank 0's batches, in order. Called by all ranks.

    Args:
        is_async: Whether ranks must not wait for each other. They then compare only the first batches.
        collate: Replaces the loader's function.
        all_at_once: Whether to draw and compare all indices first, so that only the first share needs the
            other ranks and the common random streams.
    """
    advice = "Every rank must build the same data set: seed whatever splits it, or pass sharded=True."
    agree_on_items(group, {"The data set": _describe(loader.dataset)}, advice)
    sampler: Any = loader.batch_sampler
    is_static = type(sampler) is BatchSampler and type(sampler.sampler) in _STATIC_SAMPLERS
    with STREAMS.common():
        batches = iter(sampler)
        if loader not in _persistent:  # The workers' seed, which one process would draw now.
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)

    def shares() -> Iterator[Share]:
        ahead = _BATCHES_AHEAD if is_async or is_static else 1
        if all_at_once:
            ahead = _MAX_BATCHES_AT_ONCE
        for indices in _joint_indices(batches, group, ahead, is_async):
            split = split_batch.split(len(indices), group.rank, group.size)
            yield Share(indices[split.part], split.context())

    return _load(loader, shares, None, collate or loader.collate_fn)


def own_shares(loader: DataLoader, is_alone: bool) -> Iterator[Share]:
    """The batches of this rank's own loader, less what a `DistributedSampler` repeats at the end."""

    def shares() -> Iterator[Share]:
        remaining = _unpadded_length(loader)
        for indices in loader.batch_sampler or ():
            real = indices
            if remaining is not None:
                real = indices[:remaining]
                remaining -= len(real)
            yield local_share(real, len(real)) if len(real) else local_share(indices, 0, is_filler=True)

    return _load(loader, shares, loader.generator if is_alone else None, loader.collate_fn)


def _joint_indices(batches: Iterator[Any], group: Group, ahead: int, is_async: bool) -> Iterator[Any]:
    """Rank 0's lists of indices. Each rank draws its own, and they are sent only where those differ."""
    digests = IntAllGather(group, "the next batches' indices")
    compares = True
    while True:
        with STREAMS.common():
            coming = list(islice(batches, ahead))
        if compares and len(set(digests.exchange(xxhash.xxh3_64_intdigest(pickle.dumps(coming)) >> 1))) > 1:
            if is_async:  # There is no later chance.
                with STREAMS.common():
                    coming += batches
            coming = broadcast_object(coming)
        compares = not is_async
        yield from coming
        if len(coming) < ahead:
            return


def _unpadded_length(loader: DataLoader) -> int | None:
    """How many of this rank's samples are real, if the loader's `DistributedSampler` pads them."""
    sampler: Any = distributed_sampler(loader)
    if sampler is None or sampler.drop_last or type(sampler).__iter__ is not DistributedSampler.__iter__:
        return None
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))


class _ShareSampler:
    """The batch sampler of a loader's copy. It keeps each share's context until the loader delivers it."""

    def __init__(self) -> None:
        self.shares: Callable[[], Iterator[Share]] | None = None
        self.pending: deque[ShareContext] = deque()

    def __iter__(self) -> Iterator[Any]:
        assert self.shares is not None
        for indices, context in self.shares():
            self.pending.append(context)
            yield indices


def _load(
    loader: DataLoader,
    shares: Callable[[], Iterator[Share]],
    generator: torch.Generator | None,
    collate: Collate,
) -> Iterator[Share]:
    """Load these shares as `loader` would. With no `generator`, this rank's stream seeds its workers."""
    own = _persistent.get(loader)
    if own is None or own.collate_fn != collate:
        own = copy_loader(loader, batch_sampler=_ShareSampler(), collate_fn=collate, generator=generator)
        if loader.persistent_workers:
            _persistent[loader] = own
    sampler = own.batch_sampler
    assert isinstance(sampler, _ShareSampler)
    sampler.shares = shares
    sampler.pending.clear()
    try:
        for batch in own:
            yield Share(batch, sampler.pending.popleft())
    finally:
        sampler.shares = None  # It holds the loader, whose end would otherwise never end the workers.


def _describe(dataset: Any) -> str:
    """What ranks can cheaply compare of a data set."""
    if isinstance(dataset, data.Subset):
        indices = zlib.crc32(np.asarray(dataset.indices).tobytes())
        return f"{len(dataset)} samples (indices {indices:08x}) of {_describe(dataset.dataset)}"
    if isinstance(dataset, data.ConcatDataset):
        return f"({' + '.join(map(_describe, dataset.datasets))})"
    return f"{len(dataset)} samples" if hasattr(dataset, "__len__") else "samples"
