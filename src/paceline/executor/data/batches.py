"""The loop over a job's batches, which every rank goes through equally often."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from typing import Any, Literal, cast

import torch

from paceline.collectives.group import Group
from paceline.collectives.objects import Marks, broadcast_object, gather_json
from paceline.errors import MismatchError
from paceline.executor.data import batch_context, by_length, loaders, split_batch
from paceline.executor.data.batch_context import Share
from paceline.executor.data.lengths import Cost
from paceline.kernels.fast.allocator import limit_growth
from paceline.rng import STREAMS

_END = object()


class Batches:
    """This rank's share of each batch of `data`. Like a `DataLoader`, it can be gone through many times.

    With `meet`, ranks that train wait for each other only in that, which is called before and after the loop.
    Shares then stay in order, since ranks must wait for each other to compare lengths.
    """

    def __init__(
        self,
        data: Iterable[Any],
        group: Group,
        sharded: bool,
        meet: Callable[[str], None] | None = None,
        prefetch: Callable[[Any], object] | None = None,
        cost: Cost | Literal[False] | None = None,
    ) -> None:
        if not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
            raise TypeError(f"batches needs a DataLoader or another iterable, not {type(data).__name__}.")
        if not (prefetch is None or callable(prefetch)):
            raise TypeError(f"prefetch is a function of a batch, not {type(prefetch).__name__}.")
        if not (cost is None or cost is False or callable(cost)):
            raise TypeError(f"cost is a function of a sample, None or False, not {cost!r:.80}.")
        self._data, self._group, self._meet, self._prefetch = data, group, meet, prefetch
        self._is_sharded = sharded or loaders.distributed_sampler(data) is not None
        self._cost = False if meet else cost
        if callable(cost) and (self._is_sharded or not loaders.has_indices(data)):
            warnings.warn(
                "cost has no effect on ready-made batches or on each rank's own data. Pass a DataLoader over "
                "a map-style data set, with no DistributedSampler.",
                stacklevel=3,
            )
        self._marks = Marks(group, "the next batch")
        self._longest = None
        if self._is_sharded:  # Asked now, so that `len` needs no other rank.
            lengths = gather_json(group, _length(data))
            self._longest = None if None in lengths else max(lengths)

    def __len__(self) -> int:
        length = self._longest if self._is_sharded and not self._is_free() else _length(self._data)
        if length is None:
            raise TypeError(f"These batches have no length, because {type(self._data).__name__} has none.")
        return length

    def __iter__(self) -> Iterator[Any]:
        return batch_context.register(self._between(self._meet) if self._meet else self._loop())

    def _between(self, meet: Callable[[str], None]) -> Generator[Any, None, None]:
        meet("the start of a loop over batches")
        with contextlib.suppress(GeneratorExit):
            yield from self._loop()
        meet("the end of a loop over batches")

    def _is_free(self) -> bool:
        """Evaluation keeps its fillers, which `fetch` needs."""
        return self._meet is not None and torch.is_grad_enabled()

    def _loop(self) -> Generator[Any, None, None]:
        alone = self._group.size == 1
        with contextlib.nullcontext() if alone else STREAMS.own(self._group), batch_context.loop() as turn:
            shares = self._shares(alone)
            if self._prefetch:
                shares = _ahead(shares, self._prefetch)
            for share in shares:
                limit_growth()
                batch_context.begin(turn, share)
                yield share.batch

    def _shares(self, alone: bool) -> Iterator[Share]:
        data: Any = self._data
        has_indices, is_free = loaders.has_indices(data), self._is_free()
        if not (alone or self._is_sharded):
            if has_indices and self._cost is not False and by_length.applies_to(data, self._cost):
                return iter(by_length.SharesByLength(data, self._group, self._cost))
            return loaders.split(data, self._group, is_free) if has_indices else self._split(is_free)
        own = (
            loaders.unpadded(data, alone)
            if has_indices
            else (Share(batch, False, _samples(batch)) for batch in data)
        )
        return own if alone or is_free else self._filled(own)

    def _split(self, is_free: bool) -> Iterator[Share]:
        """Every rank makes every batch, from the common random streams, and keeps its part."""
        drawing = contextlib.nullcontext if isinstance(self._data, list | tuple) else STREAMS.common
        with drawing():
            batches = iter(self._data)
        while True:
            with drawing():
                batch = next(batches, _END)
            samples = -1 if batch is _END else split_batch.count_samples(batch)
            if not is_free and len(set(seen := self._marks.exchange(samples))) > 1:
                views = ("no more batches" if count < 0 else f"a batch of {count}" for count in seen)
                advice = "Every rank must pass the same data, or pass its own with sharded=True."
                raise MismatchError.between(
                    "The data", dict(zip(self._group.names, views, strict=True)), advice
                )
            if batch is _END:
                return
            part, is_filler = split_batch.share(samples, self._group.rank, self._group.size)
            yield Share(split_batch.take(batch, samples, part), is_filler, len(range(samples)[part]))

    def _filled(self, own: Iterator[Share]) -> Iterator[Share]:
        """A rank that runs out repeats its last batch as a filler; one that had none borrows one."""
        last, is_first = None, True
        while True:
            share = next(own, None)
            states = self._marks.exchange(0 if share is None else 1 if share.is_filler else 2)
            if max(states) < 2:
                return
            last = share.batch if share else last
            if is_first and 0 in states:
                borrowed = broadcast_object(last, root=states.index(2))
                last = last if share else borrowed
            is_first = False
            yield share or Share(last, True, 0)


def _ahead(shares: Iterator[Share], prefetch: Callable[[Any], object]) -> Iterator[Share]:
    for share, following in itertools.pairwise(itertools.chain(shares, [None])):
        if following:
            prefetch(following.batch)
        yield cast(Share, share)


def _length(data: Any) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except TypeError:  # A DataLoader over an iterable data set.
        return None


def _samples(batch: Any) -> int | None:
    try:
        return split_batch.count_samples(batch)
    except ValueError:
        return None
