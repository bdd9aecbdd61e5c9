"""Shares of a `DataLoader` over a map-style data set: each rank loads and collates only its own samples."""

import copy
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

from paceline.collectives.group import Group
from paceline.collectives.objects import Marks, agree_on_items, broadcast_object
from paceline.executor.data.batch_context import Share
from paceline.executor.data.split_batch import share
from paceline.rng import STREAMS

# These never look at how training goes, so their indices can be read, and sent, well ahead.
_BLIND = (data.RandomSampler, data.SequentialSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_AHEAD = 256

# Kept from epoch to epoch, with their persistent workers.
_persistent: "weakref.WeakKeyDictionary[DataLoader, DataLoader]" = weakref.WeakKeyDictionary()


def has_indices(loader: Any) -> bool:
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and loader.batch_sampler is not None
        and not isinstance(loader.dataset, data.IterableDataset)
    )


def distributed_sampler(loader: Any) -> DistributedSampler | None:
    samplers = (
        getattr(getattr(loader, "batch_sampler", None), "sampler", None),
        getattr(loader, "sampler", None),
    )
    return next((sampler for sampler in samplers if isinstance(sampler, DistributedSampler)), None)


def split(
    loader: DataLoader, group: Group, is_free: bool, collate: Callable[[Any], Any] | None = None
) -> Iterator[Share]:
    """This rank's share of each of rank 0's batches, in order. `collate` replaces the loader's function.

    With `is_free`, ranks compare only the first batches.
    """
    advice = "Every rank must build the same data set: seed whatever splits it, or pass sharded=True."
    agree_on_items(group, {"The data set": _describe(loader.dataset)}, advice)
    sampler: Any = loader.batch_sampler
    ahead = _AHEAD if is_free or (type(sampler) is BatchSampler and type(sampler.sampler) in _BLIND) else 1
    marks = Marks(group, "the next batches' indices")
    with STREAMS.common():
        batches = iter(sampler)
        if loader not in _persistent:  # The workers' seed, which one process would draw now.
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)

    def shares() -> Iterator[Share]:
        compares = True
        while True:
            with STREAMS.common():
                coming = list(islice(batches, ahead))
            if compares and len(set(marks.exchange(xxhash.xxh3_64_intdigest(pickle.dumps(coming)) >> 1))) > 1:
                with STREAMS.common():
                    coming += batches if is_free else ()
                coming = broadcast_object(coming)
            compares = not is_free
            for indices in coming:
                part, is_filler = share(len(indices), group.rank, group.size)
                yield Share(indices[part], is_filler, len(indices[part]), joint_samples=len(indices))
            if len(coming) < ahead:
                return

    return _load(loader, shares, None, collate or loader.collate_fn)


def unpadded(loader: DataLoader, alone: bool) -> Iterator[Share]:
    """The batches of this rank's own loader, less what a `DistributedSampler` repeats at the end."""
    sampler: Any = distributed_sampler(loader)
    is_padded = (
        sampler is not None
        and not sampler.drop_last
        and type(sampler).__iter__ is DistributedSampler.__iter__
    )

    def shares() -> Iterator[Share]:
        left = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas)) if is_padded else None
        for indices in loader.batch_sampler or ():
            real = indices if left is None else indices[:left]
            left = left and left - len(real)
            yield Share(real if len(real) else indices, not len(real), len(real))

    return _load(loader, shares, loader.generator if alone else None, loader.collate_fn)


class _Indices:
    """The batch sampler of a loader's copy. It remembers what it gave out until the loader delivers it."""

    shares: Callable[[], Iterator[Share]]

    def __init__(self) -> None:
        self.given: deque[Share] = deque()

    def __iter__(self) -> Iterator[Any]:
        for each in self.shares():
            self.given.append(each)
            yield each.batch


def _load(
    loader: DataLoader, shares: Callable[[], Iterator[Share]], generator: Any, collate: Callable[[Any], Any]
) -> Iterator[Share]:
    """Load these shares as `loader` would. With no `generator`, this rank's stream seeds its workers."""
    own: Any = _persistent.get(loader)
    if own is None or own.collate_fn != collate:
        own = copy.copy(loader)
        own.collate_fn = collate
        vars(own).update(batch_sampler=_Indices(), generator=generator, in_order=True, _iterator=None)
        if loader.persistent_workers:
            _persistent[loader] = own
    indices = own.batch_sampler
    indices.shares = shares
    indices.given.clear()
    try:
        for batch in own:
            yield Share(batch, *indices.given.popleft()[1:])
    finally:
        indices.shares = None  # It holds the loader, whose end would otherwise never end the workers.


def _describe(dataset: Any) -> str:
    if isinstance(dataset, data.Subset):
        indices = zlib.crc32(np.asarray(dataset.indices).tobytes())
        return f"{len(dataset)} samples (indices {indices:08x}) of {_describe(dataset.dataset)}"
    if isinstance(dataset, data.ConcatDataset):
        return f"({' + '.join(map(_describe, dataset.datasets))})"
    return f"{len(dataset)} samples" if hasattr(dataset, "__len__") else "samples"
