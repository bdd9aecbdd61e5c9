"""The loop over a job's batches, which every rank goes through equally often."""

import contextlib
import copy
import functools
import itertools
import logging
import threading
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from typing import Any, Literal, Protocol

import torch
from torch.utils.data import default_collate

from paceline.collectives.group import Group
from paceline.collectives.objects import IntAllGather, broadcast_object, gather_json
from paceline.executor.data import attribution, batch_context, indices, loaders, split_batch, subclasses
from paceline.executor.data.by_length import shares as by_length
from paceline.executor.data.by_length.lengths import Cost
from paceline.executor.data.checks import datasets, mixing, padding
from paceline.executor.data.checks.mixing import SampleMixing
from paceline.executor.data.observer import LoopObserver, observed
from paceline.executor.data.ready_made import ReadyMadeShares
from paceline.executor.data.share import Share, ShareContext, ZippedShare, local_share
from paceline.executor.data.totals import metrics, reductions
from paceline.kernels.fast.allocator import limit_growth
from paceline.rng import STREAMS

logger = logging.getLogger(__name__)

_THREAD_WARNING = (
    "This loop over executor.batches runs in another thread than the one that called batches, and must not "
    "run while that one steps. To load ahead, put the thread inside: executor.batches(prefetched(data))."
)

# What a rank tells the others of its next batch, where that is not its number of samples.
_NO_BATCH = -1
_FILLER = -2
_UNKNOWN_SIZE = -3

# Does, once, what one process does in `iter(data)`, and returns the iterator that the loop needs, if any.
Start = Callable[[], Any]

# Those of the iterators that have not begun, each with its thread, in the order of their making.
_unstarted: "weakref.WeakKeyDictionary[Start, int]" = weakref.WeakKeyDictionary()


class ReplicaChecks(Protocol):
    """Compares the ranks' models around a loop. All ranks make each call."""

    def check_loop_start(self) -> None:
        """Before the first batch."""

    def check_loop_end(self) -> None:
        """After the last batch, unless the program has left the loop early."""


class Batches:
    """This rank's share of each batch of `data`. Like a `DataLoader`, it can be gone through many times.

    Args:
        sharded: Whether `data` is this rank's own, and not the joint batches.
        synchronize: Given for asynchronous training. Ranks then wait for each other only in this, which is
            called with the occasion before and after the loop. Shares stay in order, since comparing lengths
            would make ranks wait.
        prefetch: Is shown each share one iteration early.
        cost: Gives a sample's length. None measures it, and False keeps shares in order.
        dim: The sample axis of ready-made batches.
        exact: Whether to keep to one process's result where samples are mixed, or fillers may be counted.
        replicas: Is called around each loop, unless a prefetch thread runs it.
        observer: Is told when the program's own code runs.
    """

    def __init__(
        self,
        data: Iterable[Any],
        group: Group,
        sharded: bool,
        synchronize: Callable[[str], None] | None = None,
        prefetch: Callable[[Any], object] | None = None,
        cost: Cost | Literal[False] | None = None,
        dim: int = 0,
        exact: bool = True,
        replicas: ReplicaChecks | None = None,
        observer: LoopObserver | None = None,
    ) -> None:
        if not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
            raise TypeError(f"batches needs a DataLoader or another iterable, not {type(data).__name__}.")
        if not (prefetch is None or callable(prefetch)):
            raise TypeError(f"prefetch is a function of a batch, not {type(prefetch).__name__}.")
        if not (cost is None or cost is False or callable(cost)):
            raise TypeError(f"cost is a function of a sample, None or False, not {cost!r:.80}.")
        if type(dim) is not int or dim < 0:
            raise TypeError(f"dim is the number of the sample axis, from 0, not {dim!r:.80}.")
        self._data: Any = data
        self._dim = dim
        self._is_exact = exact
        self._thread = threading.get_ident()  # Any other that runs the loop is taken for a prefetch thread.
        self._group = group
        self._synchronize = synchronize
        self._prefetch = prefetch
        self._replicas = replicas
        self._observer = observer
        self._is_sharded = sharded or loaders.distributed_sampler(data) is not None
        self._cost = False if synchronize or (cost is None and not exact) else cost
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
        start = functools.cache(self._start)
        _unstarted[start] = threading.get_ident()
        loop = self._loop(start, with_contexts)
        return batch_context.register(_between(self._synchronize, loop) if self._synchronize else loop)

    def _is_async(self) -> bool:
        """Whether ranks go through a loop that begins now each at its own pace. Evaluation is in step."""
        return self._synchronize is not None and torch.is_grad_enabled()

    def _loop(self, start: Start, with_contexts: bool) -> Generator[Any, None, None]:
        if self._group.size > 1:
            metrics.adapt()
            reductions.set_checking(self._is_exact)
        if threading.get_ident() != self._thread:
            if not with_contexts and self._can_run_in_background():
                with self._own_streams(body_thread=self._thread):
                    shares = self._on_axis(self._background_shares(self._started(start)))
                    yield from batch_context.in_background(self._group, shares, self._thread, self._observer)
                return
            warnings.warn(_THREAD_WARNING, stacklevel=2)
        with contextlib.ExitStack() as stack:
            is_own_thread = threading.get_ident() == self._thread
            iteration = stack.enter_context(observed(self._observer if is_own_thread else None))
            if self._replicas:
                self._replicas.check_loop_start()
            stack.enter_context(self._own_streams())
            loops = [stack.enter_context(batch_context.open_loop(self._group, self._observer))]
            shares = self._on_axis(self._shares(self._started(start)))
            if self._prefetch:
                shares = _shown_early(shares, self._prefetch)
            for share in shares:
                limit_growth()
                members = _members(share)
                STREAMS.begin_iteration(members[0].context.samples)
                while len(loops) < len(members):  # Each member of a `zip` counts as a loop of its own.
                    loops.append(stack.enter_context(batch_context.open_loop(self._group, self._observer)))
                for index, member in enumerate(members):
                    batch_context.deliver(
                        loops[index], Share(None, member.context) if with_contexts else member
                    )
                given = share.batch
                if with_contexts:
                    given = Share(given, attribution.merge([member.context for member in members]))
                iteration.begin(members)
                STREAMS.shares_in_use[stack] = share.batch
                try:
                    yield given
                finally:
                    del STREAMS.shares_in_use[stack]
                    iteration.end()
                STREAMS.is_loading = True
            if self._replicas:
                self._replicas.check_loop_end()

    def _started(self, start: Start) -> Any:
        """The result of `start`. All iterators that have been made start now, as those of a `zip` would."""
        thread = threading.get_ident()
        with STREAMS.common() if self._group.size > 1 else contextlib.nullcontext():
            for other in [other for other, maker in _unstarted.items() if maker == thread]:
                del _unstarted[other]
                other()
            _unstarted.pop(start, None)
            return start()

    def _start(self) -> Any:
        """See `Start`. It needs no other rank."""
        if self._group.size == 1:
            return self._own_shares()
        if self._is_sharded or subclasses.can_split(self._data):
            return None
        return loaders.begin(self._data) if loaders.has_indices(self._data) else iter(self._data)

    def _on_axis(self, shares: Iterator[Any]) -> Iterator[Any]:
        return map(functools.partial(_with_axis, self._dim), shares) if self._dim else shares

    def _own_streams(self, body_thread: int | None = None) -> contextlib.AbstractContextManager[None]:
        """A job of one draws exactly what the plain script draws."""
        return STREAMS.own(self._group, body_thread) if self._group.size > 1 else contextlib.nullcontext()

    def _shares(self, started: Any) -> Iterator[Share | ZippedShare]:
        """Choose the source of a loop that begins now."""
        if self._group.size == 1:
            return started
        if self._is_sharded:
            return self._own_shares() if self._is_async() else self._with_fillers(self._own_shares())
        if loaders.has_indices(self._data):
            return self._shares_by_index(started)
        if started is None:
            return self._shares_of_subclass()
        return self._ready_made_shares(started)

    def _own_shares(self) -> Iterator[Share]:
        if loaders.has_indices(self._data):
            return loaders.own_shares(self._data, is_alone=self._group.size == 1)
        is_padded = self._group.size > 1 and loaders.distributed_sampler(self._data) is not None
        if is_padded and subclasses.can_split(self._data) and self._keeps_meaning_by_index():
            return subclasses.shares(self._data, self._group, is_sharded=True)
        return _own_batches(iter(self._data), self._dim)

    def _shares_by_index(self, batches: Iterator[Any], is_in_background: bool = False) -> Iterator[Share]:
        loader, group = self._data, self._group
        datasets.require_same(loader, group)
        own = indices.shares(loader, batches, group, self._is_async(), all_at_once=is_in_background)
        is_by_length = self._cost is not False and by_length.applies_to(loader, self._cost)

        def make_shares(load: loaders.Load) -> Iterator[Share]:
            if is_in_background or not is_by_length:
                return load(loader.collate_fn)
            logger.debug("Samples may be traded by length in this loop.")
            return iter(by_length.SharesByLength(loader, load, group, self._cost or None))

        may_mix = loader.collate_fn is not default_collate and not callable(self._cost)
        if may_mix and self._is_exact and not self._is_async():
            return mixing.checked_shares(loader, own, group, make_shares, can_exchange=not is_in_background)
        return make_shares(functools.partial(loaders.split_shares, loader, own))

    def _shares_of_subclass(self) -> Iterator[Share | ZippedShare]:
        """By index, unless that would change what the loader does."""
        if self._keeps_meaning_by_index():
            datasets.require_same(self._data, self._group)
            shares = subclasses.shares(self._data, self._group, is_sharded=False)
            return padding.attach(self._data, shares) if self._is_exact else shares
        with STREAMS.common():
            return self._ready_made_shares(iter(self._data))

    def _keeps_meaning_by_index(self) -> bool:
        return not self._is_async() and mixing.classify_subclass(self._data, self._group) is SampleMixing.NONE

    def _ready_made_shares(self, batches: Iterator[Any]) -> Iterator[Share | ZippedShare]:
        source = ReadyMadeShares(self._data, self._group, self._dim)
        return source.shares(batches, compared=1) if self._is_async() else source.shares(batches)

    def _can_run_in_background(self) -> bool:
        """Whether the loop can do without collectives, which would fall among a step's in any order."""
        if self._synchronize or self._prefetch:
            return False
        if self._group.size == 1:
            return True
        if self._is_sharded:
            return False
        if loaders.has_indices(self._data):
            return indices.can_draw_all_at_once(self._data)
        return isinstance(self._data, list | tuple)

    def _background_shares(self, started: Any) -> Iterator[Share | ZippedShare]:
        """Shares in order. Only the first needs the other ranks, and the program is waiting for that one."""
        logger.debug("A loop over batches runs in another thread: its shares are tracked, and in order.")
        if self._group.size == 1:
            return started
        if loaders.has_indices(self._data):
            return self._shares_by_index(started, is_in_background=True)
        source = ReadyMadeShares(self._data, self._group, self._dim)
        source.compare_list()
        return source.shares(started, compared=0)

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


def _members(share: Share | ZippedShare) -> list[Share]:
    return share.members if isinstance(share, ZippedShare) else [share]


def _with_axis(dim: int, share: Share | ZippedShare) -> Share | ZippedShare:
    for member in _members(share):
        member.context.dim = dim
    return share


def _own_batches(data: Iterable[Any], dim: int) -> Iterator[Share]:
    """The shares of an iterable of this rank's own ready-made batches."""
    for batch in data:
        try:
            samples = split_batch.count_samples(batch, dim)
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


def _shown_early(shares: Iterator[Any], prefetch: Callable[[Any], object]) -> Iterator[Any]:
    """Show each share to `prefetch` before the one ahead of it is delivered."""
    share = next(shares, None)
    while share is not None:
        following = next(shares, None)
        if following is not None:
            prefetch(following.batch)
        yield share
        share = following


def _length(data: Any) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except TypeError:  # A DataLoader over an iterable data set.
        return None
