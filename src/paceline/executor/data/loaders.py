"""Shares of a `DataLoader` over a map-style data set: each rank loads and collates only its own samples."""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler

from paceline._torch.training.dataloader import copy_loader
from paceline.executor.data import indices
from paceline.executor.data.share import Share, ShareContext, local_share

Collate = Callable[[Any], Any]
Load = Callable[[Collate], Iterator[Share]]  # Loads one loop's shares in order, with this collate function.

# The copies of loaders with persistent workers, which are kept from epoch to epoch.
_persistent: "weakref.WeakKeyDictionary[DataLoader, DataLoader]" = weakref.WeakKeyDictionary()


def has_indices(loader: Any) -> bool:
    """Whether this loader `is_indexed`, and iterates as PyTorch's does, so that a copy can stand for it."""
    return is_indexed(loader) and type(loader).__iter__ is DataLoader.__iter__


def is_indexed(loader: Any) -> bool:
    """Whether this is a `DataLoader` whose batches are lists of indices before they are loaded."""
    return (
        issubclass(type(loader), DataLoader)  # Accelerate's wrapper only claims to be one.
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


def begin(loader: DataLoader) -> Iterator[Any]:
    """The lists of indices for `split_shares`. It draws what `iter(loader)` would, on this rank alone."""
    return indices.begin(loader, seeds_workers=loader not in _persistent)


def split_shares(loader: DataLoader, shares: Iterator[Share], collate: Collate) -> Iterator[Share]:
    """Load shares of the joint batches' indices. `collate` stands in for the loader's function."""
    return _load(loader, lambda: shares, None, collate)


def own_shares(loader: DataLoader, is_alone: bool) -> Iterator[Share]:
    """The batches of this rank's own loader, less what a `DistributedSampler` repeats at the end."""
    shares = functools.partial(own_indices, loader, loader.batch_sampler)
    return _load(loader, shares, loader.generator if is_alone else None, loader.collate_fn)


def own_indices(loader: DataLoader, batches: Any) -> Iterator[Share]:
    """The lists of indices of this rank's own loader, less a `DistributedSampler`'s padding."""
    padding = _padding(loader)
    for batch in batches:
        real = batch if padding is None else [index for index in batch if index != padding]
        yield local_share(real, len(real)) if len(real) else local_share(batch, 0, is_filler=True)


def _padding(loader: DataLoader) -> int | None:
    """The index that the loader's `DistributedSampler` repeats on this rank, which has it only once."""
    sampler: Any = distributed_sampler(loader)
    if sampler is None or sampler.drop_last:
        return None
    keeps_order = type(sampler).__iter__ is DistributedSampler.__iter__ or hasattr(sampler, "state_dict")
    real = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
    if not keeps_order or real == sampler.num_samples:
        return None
    return list(DistributedSampler.__iter__(sampler))[-1]


class _ShareSampler:
    """The batch sampler of a loader's copy. It keeps each share's context until the loader delivers it."""

    def __init__(self) -> None:
        self.shares: Callable[[], Iterator[Share]] | None = None
        self.pending: deque[ShareContext] = deque()

    def __iter__(self) -> Iterator[Any]:
        assert self.shares is not None
        for batch, context in self.shares():
            self.pending.append(context)
            yield batch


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
    return _with_contexts(iter(own), sampler)


def _with_contexts(batches: Iterator[Any], sampler: _ShareSampler) -> Iterator[Share]:
    try:
        for batch in batches:
            yield Share(batch, sampler.pending.popleft())
    finally:
        sampler.shares = None  # It holds the loader, whose end would otherwise never end the workers.
