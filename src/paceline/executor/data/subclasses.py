"""Shares of a subclass of `DataLoader` that has its own `__iter__`, such as torchdata's `StatefulDataLoader`.

The loader itself runs, so that its method has its effects and its `state_dict` stays true. While it makes its
iterator, its batch sampler is replaced by one that gives only this rank's part of each list of indices.
"""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from paceline._torch.training import dataloader
from paceline.collectives.group import Group
from paceline.errors import PacelineError
from paceline.executor.data import indices, loaders
from paceline.executor.data.share import Share, ShareContext
from paceline.rng import STREAMS
from paceline.util.callsite import caller
from paceline.util.generators import seed_from_text


def can_split(loader: Any) -> bool:
    """Whether this is such a loader, and will ask its batch sampler for the indices of its next pass."""
    if not loaders.is_indexed(loader) or loaders.has_indices(loader):
        return False
    names = getattr(getattr(type(loader).__iter__, "__code__", None), "co_names", ())
    makes_iterator = not {"__iter__", "_get_iterator"}.isdisjoint(names)
    if not (makes_iterator and dataloader.LOADER_STATE.is_available):
        return False
    is_replaceable = isinstance(dataloader.reused_sampler(loader), _Sampler | None)
    return is_replaceable and (is_stateful(loader) or indices.can_draw_all_at_once(loader))


def is_stateful(loader: DataLoader) -> bool:
    """Whether the loader records its position, so that no indices may be drawn ahead of it."""
    return hasattr(loader, "state_dict")


def shares(loader: DataLoader, group: Group, is_sharded: bool) -> Iterator[Share]:
    """This rank's share of each of rank 0's batches, or if `is_sharded` its own. Called by all ranks.

    Raises:
        PacelineError: The loader does not give one batch for each list of indices.
    """
    sampler = dataloader.reused_sampler(loader)
    if sampler is None:
        sampler = (_StatefulSampler if _has_state(loader.batch_sampler) else _Sampler)(loader.batch_sampler)
    cut = functools.partial(loaders.own_indices, loader)
    if not is_sharded:
        all_at_once = not is_stateful(loader)  # Its `__iter__` may read in a thread, which cannot compare.
        cut = functools.partial(indices.shares, loader, group=group, is_async=False, all_at_once=all_at_once)
    current = _Pass(cut)
    seed_worker = functools.partial(_seed_worker, group.rank, loader.worker_init_fn)
    sampler.current = current
    try:
        with current, dataloader.replaced(loader, batch_sampler=sampler, worker_init_fn=seed_worker):
            batches = iter(loader)
            first = list(itertools.islice(batches, 1))
        in_flight = dataloader.batches_in_flight(batches)
        while in_flight is not None and len(current.pending) > in_flight + len(first):
            current.pending.popleft()  # A resumed loader has skipped these.
        for batch in itertools.chain(first, batches):
            if not current.pending:
                raise _not_one_to_one(loader)
            yield Share(batch, current.pending.popleft())
        if current.pending:
            raise _not_one_to_one(loader)
    finally:
        sampler.current = None


class _Pass:
    """One pass through the loader, and the contexts of the shares that it has not delivered yet.

    As a context manager it installs the common random streams until the first indices are asked for. So the
    loader's preparations draw as in one process, and loading draws from this rank's own streams.

    Args:
        cut: Makes this rank's shares from the sampler's lists of indices.
    """

    def __init__(self, cut: Callable[[Iterator[Any]], Iterator[Share]]) -> None:
        self.pending: deque[ShareContext] = deque()
        self._cut = cut
        self._preparing = contextlib.ExitStack()
        self._is_preparing = False

    def __enter__(self) -> None:
        self._preparing.enter_context(STREAMS.common())
        self._is_preparing = True

    def __exit__(self, *_: object) -> None:
        self._preparing.close()
        self._is_preparing = False

    def begin(self, sampler: Any) -> Iterator[Any]:
        """An iterator of this rank's indices, which stands in for `iter(sampler)`."""
        with contextlib.nullcontext() if self._is_preparing else STREAMS.common():
            batches = iter(sampler)
        return (_StatefulIterator if _has_state(batches) else _Iterator)(batches, self._own_indices(batches))

    def _own_indices(self, batches: Iterator[Any]) -> Iterator[Any]:
        self.__exit__()
        for own, context in self._cut(batches):
            self.pending.append(context)
            yield own


class _Proxy:
    """Has the attributes of another object."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "target"), name)


class _StatefulProxy(_Proxy):
    """Has these methods in its class, where a check against a protocol looks for them."""

    def state_dict(self) -> Any:
        """The target's state."""
        return self.target.state_dict()

    def load_state_dict(self, state: Any) -> None:
        """Give the target this state."""
        self.target.load_state_dict(state)


class _Sampler(_Proxy):
    """Stands in for a batch sampler. Persistent workers keep it, so between passes it changes nothing."""

    current: _Pass | None = None

    def __iter__(self) -> Iterator[Any]:
        return self.current.begin(self.target) if self.current else iter(self.target)

    def __len__(self) -> int:
        return len(self.target)


class _Iterator(_Proxy):
    """Stands in for a batch sampler's iterator."""

    def __init__(self, target: Iterator[Any], own_indices: Iterator[Any]) -> None:
        super().__init__(target)
        self._own_indices = own_indices

    def __iter__(self) -> "_Iterator":
        return self

    def __next__(self) -> Any:
        return next(self._own_indices)


class _StatefulSampler(_Sampler, _StatefulProxy):
    """Stands in for a batch sampler that has a state."""


class _StatefulIterator(_Iterator, _StatefulProxy):
    """Stands in for an iterator that has a state."""


def _has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _seed_worker(rank: int, initialize: Callable[[int], None] | None, worker: int) -> None:
    """All ranks' workers have the same seeds, and must augment differently."""
    seed_from_text(f"{torch.initial_seed()} {rank}")
    if initialize:
        initialize(worker)


def _not_one_to_one(loader: DataLoader) -> PacelineError:
    return PacelineError(
        f"In the loop at {caller()}, each rank's {type(loader).__name__} loads a part of every batch, but it "
        "has added or dropped batches. Pass iter(loader), so that every rank makes whole batches."
    )
