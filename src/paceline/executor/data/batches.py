"""The loop over a job's batches, which every rank goes through equally often."""

import contextlib
import copy
import itertools
import logging
import threading
import warnings
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from typing import Any, Literal

import torch

from paceline.collectives.group import Group
from paceline.collectives.objects import IntAllGather, agree_on_items, broadcast_object, gather_json
from paceline.errors import MismatchError
from paceline.executor.data import batch_context, loaders, split_batch
from paceline.executor.data.by_length import shares as by_length
from paceline.executor.data.by_length.lengths import Cost
from paceline.executor.data.share import Share, ShareContext, local_share
from paceline.kernels.fast.allocator import limit_growth
from paceline.rng import STREAMS

logger = logging.getLogger(__name__)

_END = object()

_SAME_DATA_ADVICE = "Every rank must pass the same data, or pass its own with sharded=True."
_THREAD_WARNING = (
    "This loop over executor.batches runs in another thread than the one that called batches, and must not "
    "run while that one steps. To load ahead, put the thread inside: executor.batches(prefetched(data))."
)

# What a rank tells the others of its next batch, where that is not its number of samples.
_NO_BATCH = -1
_FILLER = -2
_UNKNOWN_SIZE = -3


class Batches:
    """This rank's share of each batch of `data`. Like a `DataLoader`, it can be gone through many times.

    Args:
        sharded: Whether `data` is this rank's own, and not the joint batches.
        synchronize: Given for asynchronous training. Ranks then wait for each other only in this, which is
            called with the occasion before and after the loop. Shares stay in order, since comparing lengths
            would make ranks wait.
        prefetch: Is shown each share one iteration early.
        cost: Gives a sample's length. None measures it, and False keeps shares in order.
    """

    def __init__(
        self,
        data: Iterable[Any],
        group: Group,
        sharded: bool,
        synchronize: Callable[[str], None] | None = None,
        prefetch: Callable[[Any], object] | None = None,
        cost: Cost | Literal[False] | None = None,
    ) -> None:
        if not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
            raise TypeError(f"batches needs a DataLoader or another iterable, not {type(data).__name__}.")
        if not (prefetch is None or callable(prefetch)):
            raise TypeError(f"prefetch is a function of a batch, not {type(prefetch).__name__}.")
        if not (cost is None or cost is False or callable(cost)):
            raise TypeError(f"cost is a function of a sample, None or False, not {cost!r:.80}.")
        self._data: Any = data
        self._thread = threading.get_ident()  # Any other that runs the loop is taken for a prefetch thread.
        self._group = group
        self._synchronize = synchronize
        self._prefetch = prefetch
        self._is_sharded = sharded or loaders.distributed_sampler(data) is not None
        self._cost = False if synchronize else cost
        if callable(cost) and (self._is_sharded or not loaders.has_indices(data)):
            warnings.warn(
                "cost has no effect on ready-made batches or on each rank's own data. Pass a DataLoader over "
                "a map-style data set, with no DistributedSampler.",
                stacklevel=3,
            )
        self._next_sizes = IntAllGather(group, "the next batch")
        self._longest_shard = None
        if self._is_sharded:  # Asked now, so that `len` needs no other rank.
            lengths = gather_json(group, _length(data))
            self._longest_shard = None if None in lengths else max(lengths)

    def __len__(self) -> int:
        is_filled = self._is_sharded and not self._is_async()
        length = self._longest_shard if is_filled else _length(self._data)
        if length is None:
            raise TypeError(f"These batches have no length, because {type(self._data).__name__} has none.")
        return length

    def __iter__(self) -> Iterator[Any]:
        return self._begin(with_contexts=False)

    def with_contexts(self) -> Iterator[tuple[Any, ShareContext]]:
        """Each batch with its context, for an adapter that names the batch in use by `batch_context.using`.

        Such batches are never tracked, however far ahead they are read.
        """
        return self._begin(with_contexts=True)

    def _begin(self, with_contexts: bool) -> Iterator[Any]:
        loop = self._loop(with_contexts)
        return batch_context.register(_between(self._synchronize, loop) if self._synchronize else loop)

    def _is_async(self) -> bool:
        """Whether ranks go through a loop that begins now each at its own pace. Evaluation is in step."""
        return self._synchronize is not None and torch.is_grad_enabled()

    def _loop(self, with_contexts: bool) -> Generator[Any, None, None]:
        if threading.get_ident() != self._thread:
            if not with_contexts and self._can_run_in_background():
                with self._own_streams(body_thread=self._thread):
                    yield from batch_context.in_background(self._group, self._background_shares())
                return
            warnings.warn(_THREAD_WARNING, stacklevel=2)
        with self._own_streams(), batch_context.open_loop(self._group) as loop:
            shares = self._shares()
            if self._prefetch:
                shares = _shown_early(shares, self._prefetch)
            for share in shares:
                limit_growth()
                STREAMS.begin_iteration(share.context.samples)
                if with_contexts:
                    batch_context.deliver(loop, Share(None, share.context))
                    yield share
                else:
                    batch_context.deliver(loop, share)
                    yield share.batch
                STREAMS.is_loading = True

    def _own_streams(self, body_thread: int | None = None) -> contextlib.AbstractContextManager[None]:
        """A job of one draws exactly what the plain script draws."""
        return STREAMS.own(self._group, body_thread) if self._group.size > 1 else contextlib.nullcontext()

    def _shares(self) -> Iterator[Share]:
        """Choose the source of a loop that begins now."""
        data, group = self._data, self._group
        is_alone = group.size == 1
        has_indices = loaders.has_indices(data)
        is_async = self._is_async()
        if is_alone or self._is_sharded:
            own = loaders.own_shares(data, is_alone) if has_indices else _own_batches(data)
            return own if is_alone or is_async else self._with_fillers(own)
        if not has_indices:
            return self._split_batches(compares_sizes=not is_async)
        if self._cost is not False and by_length.applies_to(data, self._cost):
            logger.debug("Samples may be traded by length in this loop.")
            return iter(by_length.SharesByLength(data, group, self._cost))
        return loaders.split_shares(data, group, is_async)

    def _can_run_in_background(self) -> bool:
        """Whether the loop can do without collectives, which would fall among a step's in any order."""
        if self._synchronize or self._prefetch:
            return False
        if self._group.size == 1:
            return True
        if self._is_sharded:
            return False
        if loaders.has_indices(self._data):
            return loaders.can_draw_all_at_once(self._data)
        return isinstance(self._data, list | tuple)

    def _background_shares(self) -> Iterator[Share]:
        """Shares in order. Only the first needs the other ranks, and the program is waiting for that one."""
        logger.debug("A loop over batches runs in another thread: its shares are tracked, and in order.")
        if self._group.size == 1:
            return self._shares()
        if loaders.has_indices(self._data):
            return loaders.split_shares(self._data, self._group, is_async=False, all_at_once=True)
        agree_on_items(self._group, {"The data": _describe_sizes(self._data)}, _SAME_DATA_ADVICE)
        return self._split_batches(compares_sizes=False)

    def _split_batches(self, compares_sizes: bool) -> Iterator[Share]:
        """Every rank makes every batch, from the common random streams, and keeps its part."""
        drawing = contextlib.nullcontext if isinstance(self._data, list | tuple) else STREAMS.common
        with drawing():
            batches = iter(self._data)
        while True:
            with drawing():
                batch = next(batches, _END)
            samples = _NO_BATCH if batch is _END else split_batch.count_samples(batch)
            if compares_sizes:
                self._require_same_size(samples)
            if batch is _END:
                return
            split = split_batch.split(samples, self._group.rank, self._group.size)
            yield Share(split_batch.take(batch, samples, split.part), split.context())

    def _require_same_size(self, samples: int) -> None:
        sizes = self._next_sizes.exchange(samples)
        if sizes.count(samples) < len(sizes):
            views = ("no more batches" if size == _NO_BATCH else f"a batch of {size}" for size in sizes)
            raise MismatchError.between(
                "The data", dict(zip(self._group.global_ranks, views, strict=True)), _SAME_DATA_ADVICE
            )

    def _with_fillers(self, own: Iterator[Share]) -> Iterator[Share]:
        """A rank that runs out repeats its last batch as a filler. One that had none borrows one."""
        last_batch = None
        for index in itertools.count():
            share = next(own, None)
            sizes = self._next_sizes.exchange(_announced_size(share))
            filler_ranks = tuple(rank for rank, size in enumerate(sizes) if size in (_NO_BATCH, _FILLER))
            if len(filler_ranks) == len(sizes):
                return
            if share is not None:
                last_batch = share.batch
            if index == 0 and _NO_BATCH in sizes:
                lender = next(rank for rank in range(len(sizes)) if rank not in filler_ranks)
                borrowed = broadcast_object(last_batch, root=lender)
                if share is None:
                    last_batch = borrowed
            if share is None:
                share = local_share(_distinct_copy(last_batch), 0, is_filler=True)
            share.context.filler_ranks = filler_ranks
            share.context.sizes = tuple(sizes)
            yield share


def _between(synchronize: Callable[[str], None], loop: Iterator[Any]) -> Generator[Any, None, None]:
    """Synchronize before a loop and after it, even after a `break`."""
    synchronize("the start of a loop over batches")
    with contextlib.suppress(GeneratorExit):
        yield from loop
    synchronize("the end of a loop over batches")


def _own_batches(data: Iterable[Any]) -> Iterator[Share]:
    """The shares of an iterable of this rank's own ready-made batches."""
    for batch in data:
        try:
            samples = split_batch.count_samples(batch)
        except ValueError:
            samples = None
        yield local_share(_aliased(batch), samples)


def _aliased(batch: Any) -> Any:
    """A batch of new tensors on the same memory, so that tracking leaves the program's data alone."""
    kind = type(batch)
    if kind is torch.Tensor:
        return batch if batch.requires_grad else batch.detach()
    if kind is dict:
        return {key: _aliased(value) for key, value in batch.items()}
    if (kind is tuple or kind is list) and batch and not (kind is list and isinstance(batch[-1], int)):
        return kind([_aliased(item) for item in batch])
    return batch


def _distinct_copy(batch: Any) -> Any:
    """A batch's copy to serve as a filler, which the program can hold beside the real one."""
    try:
        return copy.deepcopy(batch)
    except Exception:  # It holds the program's own objects, or tensors in an autograd graph.
        return _aliased(batch)


def _announced_size(share: Share | None) -> int:
    if share is None:
        return _NO_BATCH
    if share.context.is_filler:
        return _FILLER
    return _UNKNOWN_SIZE if share.context.samples is None else share.context.samples


def _shown_early(shares: Iterator[Share], prefetch: Callable[[Any], object]) -> Iterator[Share]:
    """Show each share to `prefetch` before the one ahead of it is delivered."""
    share = next(shares, None)
    while share is not None:
        following = next(shares, None)
        if following is not None:
            prefetch(following.batch)
        yield share
        share = following


def _describe_sizes(batches: Iterable[Any]) -> str:
    """What ranks can compare of a list of batches, all at once."""
    sizes = [split_batch.count_samples(batch) for batch in batches]
    return f"{len(sizes)} batches of {sum(sizes)} samples (sizes {zlib.crc32(repr(sizes).encode()):08x})"


def _length(data: Any) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except TypeError:  # A DataLoader over an iterable data set.
        return None
