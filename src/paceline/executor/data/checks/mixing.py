"""Loaders whose collate function, or own `__iter__`, does not treat samples independently.

A share that is collated alone would then not be a part of the joint batch. Trials on the samples of a
loader's first batch look for three signs of that:

- A sample's rows change with the other samples, as in Mixup or with negatives from the batch.
- A batch holds more than its two halves do, other than by padding, as a subgraph holds more edges.
- It holds less than one of them, as when samples are cropped to the shortest.

Such a batch is collated whole on every rank and then split, or refused if it cannot be split.
"""

import enum
import functools
import itertools
import logging
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from paceline._torch.training import dataloader
from paceline.collectives.group import Group
from paceline.collectives.objects import IntAllGather
from paceline.errors import PacelineError
from paceline.executor.data import loaders, split_batch, subclasses
from paceline.executor.data.by_length import lengths, transfer
from paceline.executor.data.by_length.collation import are_offsets
from paceline.executor.data.by_length.rollback import rolled_back
from paceline.executor.data.checks import datasets, padding
from paceline.executor.data.checks.first_batch import FirstBatch
from paceline.executor.data.containers import flatten
from paceline.executor.data.share import Share
from paceline.executor.data.split_batch import UnsplittableError
from paceline.rng import STREAMS
from paceline.util.callsite import caller
from paceline.util.generators import RngState, seed_from_text

logger = logging.getLogger(__name__)

_KEPT = 4  # Samples that two trials have in common. Each has as many others.
_SLACK = 2  # Joined sequences lose a token or two to a shift once, and not once for each half.
_RANDOM_MARGIN = 1.5  # By which a batch of random size must exceed its halves.

Fields = dict[str, Any]  # A batch's tensors, arrays and lists, by their paths.


class SampleMixing(enum.IntEnum):
    """How a loader's batches depend on which samples are in them together."""

    NONE = 0
    SPLITTABLE = 1  # They do, and have a row for each sample.
    UNSPLITTABLE = 2


_verdicts: "weakref.WeakKeyDictionary[DataLoader, SampleMixing]" = weakref.WeakKeyDictionary()


def checked_shares(
    loader: DataLoader,
    indices: Iterator[Share],
    group: Group,
    make_shares: Callable[[loaders.Load], Iterator[Share]],
    can_exchange: bool,
) -> Iterator[Share]:
    """The shares of a loader that `has_indices`, whether or not it mixes samples. Called by all ranks.

    Args:
        indices: This rank's, for shares in order.
        make_shares: Gives the shares if it does not.
        can_exchange: Whether ranks can communicate after the first batch.

    Raises:
        PacelineError: It mixes samples, and its batches cannot be split.
    """
    if loader not in _verdicts:
        indices, again = itertools.tee(indices)
        streams = RngState.capture()
        recorder = FirstBatch(loader, indices)
        shares = make_shares(recorder.load)
        first = list(itertools.islice(shares, 1))
        if not first:
            return
        _learn(loader, recorder.joint_samples(group), group)
        if _verdicts[loader] is SampleMixing.NONE:
            del again  # It would keep all indices.
            yield from padding.attach(loader, itertools.chain([first.pop()], shares))
            return
        del shares
        streams.install()  # So that it makes no difference in which loop the trials fall.
        indices = again
    if _verdicts[loader] is SampleMixing.NONE:
        yield from padding.attach(loader, make_shares(FirstBatch(loader, indices).load))
    elif _verdicts[loader] is SampleMixing.UNSPLITTABLE:
        raise refusal(loader, "its batches have no row for each sample, by which to split them")
    elif not can_exchange:
        raise PacelineError(
            f"The loop at {caller()} runs in a prefetch thread, where ranks cannot exchange the samples that "
            "its collate function mixes. Put the thread inside: executor.batches(prefetched(data))."
        )
    else:
        logger.info("The collate function mixes samples, so every rank collates the joint batch.")
        yield from _whole_batch_shares(loader, indices, group)


def classify_subclass(loader: DataLoader, group: Group) -> SampleMixing:
    """The verdict on a loader with its own `__iter__`, from the data set's first samples. All call it."""
    if loader in _verdicts:
        return _verdicts[loader]
    has_samples = group.rank == 0 and loader.collate_fn is not default_collate and loader.batch_size != 1
    indices = list(range(_count_tried(loader))) if has_samples else []
    samples = [sample for _, sample in datasets.load(loader.dataset, indices)]
    if subclasses.is_stateful(loader):
        _learn(loader, samples, group)
    else:
        _verdicts[loader] = _agreed(_try_iteration(loader) if group.rank == 0 else SampleMixing.NONE, group)
        padding.learn(loader, samples, group)
    return _verdicts[loader]


def _learn(loader: DataLoader, samples: list[Any], group: Group) -> None:
    """Try the collate function on rank 0's samples."""
    _verdicts[loader] = _agreed(_try_collate(loader, samples), group)
    padding.learn(loader, samples, group)


def _whole_batch_shares(loader: DataLoader, indices: Iterator[Share], group: Group) -> Iterator[Share]:
    """Ranks load their shares and exchange them. Each collates the joint batch, and keeps its rows."""
    for own, context in loaders.split_shares(loader, indices, _Samples):
        count = context.joint_samples or 0
        held = split_batch.in_order(count, group.size)
        real = [] if context.is_filler else own.samples
        samples = transfer.move(group, real.copy, held, [range(count)] * group.size)
        if samples is None:
            raise refusal(loader, "its samples cannot be pickled")
        with STREAMS.common():
            batch = loader.collate_fn(samples)
        try:
            rows = split_batch.count_samples(batch)
        except UnsplittableError as error:
            raise refusal(loader, f"Paceline cannot split {error}") from None
        split = split_batch.split(rows, group.rank, group.size)
        share = split_batch.take(batch, rows, split.part)
        is_pinned = loader.pin_memory and torch.accelerator.is_available()
        yield Share(dataloader.pin_memory(share) if is_pinned else share, split.context())


def refusal(loader: DataLoader, obstacle: str) -> PacelineError:
    """The error for a loader that mixes samples, and whose batches an `obstacle` keeps from being split."""
    return PacelineError(
        f"In the loop at {caller()}, the {type(loader).__name__} builds each batch from its samples "
        f"together, as a subgraph is built, so a share of the samples gives another result; and {obstacle}. "
        "For one process's result, loop over the loader itself: every rank then trains on the whole batch. "
        "To train on each share as a batch of its own, pass exact=False to the executor."
    )


class _Samples:
    """A share's samples, which a loader's pinning leaves alone."""

    def __init__(self, samples: Any) -> None:
        self.samples = list(samples)


def _agreed(own: SampleMixing, group: Group) -> SampleMixing:
    return SampleMixing(IntAllGather(group, "whether the loader mixes samples").exchange(own)[0])


def _try_collate(loader: DataLoader, samples: list[Any]) -> SampleMixing:
    try:
        if len(samples) < 3 or lengths.is_unloaded(samples[0]):
            return SampleMixing.NONE
        longest_first = np.argsort(-lengths.sizes(samples).sum(0), kind="stable")  # These decide the padding.
        packed = [transfer.pack(samples[index]) for index in longest_first]

        def collate(batch: list[int]) -> Any:
            return loader.collate_fn([transfer.unpack(packed[index]) for index in batch])

        return _Trials(collate, [loader.collate_fn], len(samples)).verdict()
    except Exception:  # The program's own code. If it is at fault, it raises again on a real batch.
        return SampleMixing.NONE


def _count_tried(loader: DataLoader) -> int:
    dataset: Any = loader.dataset
    return min(len(dataset), max(loader.batch_size or 0, 3 * _KEPT)) if hasattr(dataset, "__len__") else 0


def _try_iteration(loader: DataLoader) -> SampleMixing:
    try:
        state = [loader.__iter__, loader.collate_fn, loader.dataset.__getitem__]
        return _Trials(functools.partial(_iterate, loader), state, _count_tried(loader)).verdict()
    except Exception:  # Whole batches are always safe.
        return SampleMixing.UNSPLITTABLE


def _iterate(loader: DataLoader, batch: list[int]) -> Any:
    """What the loader's own `__iter__` makes of one batch. It raises unless that is one batch too."""
    (only,) = itertools.islice(dataloader.copy_for_trial(loader, [batch]), 2)
    return only


class _Trials:
    """Batches of some of `count` samples, each made from the same random draws.

    Args:
        make: Makes a batch from indices.
        state: What `make` may change, which is restored after each call.
    """

    def __init__(self, make: Callable[[list[int]], Any], state: list[Any], count: int) -> None:
        self._make = make
        self._state = state
        self._count = count
        self._is_random = False

    def verdict(self) -> SampleMixing:
        """The verdict. Random mixing that cannot be split stays within each share, as other draws do."""
        kept = min(_KEPT, self._count // 3)
        batch = self._batch(range(2 * kept))
        first = flatten(batch)
        repeated = flatten(self._batch(range(2 * kept)))
        changed = flatten(self._batch([*range(kept), *range(2 * kept, 3 * kept)]))
        doubled = flatten(self._batch([*range(2 * kept)] * 2))
        with_rows = [path for path in first if _has_rows(first[path], doubled.get(path), 2 * kept)]
        repeatable = [path for path in with_rows if _rows(first[path]) == _rows(repeated[path])]
        self._is_random |= repeatable != with_rows or _shapes(first) != _shapes(repeated)
        lengths_by_split = [self._lengths_with_halves(run) for run in (1, 2)]
        exceeds_halves = all(any(map(self._exceeds_halves, each)) for each in lengths_by_split)
        is_cropped = all(any(whole < max(halves) for whole, *halves in each) for each in lengths_by_split)
        changes_rows = not _keeps_rows(first, changed, repeatable, kept)
        if not (exceeds_halves or is_cropped or changes_rows):
            return SampleMixing.NONE
        arrays = [path for path, shape in _shapes(first).items() if shape and _is_array(first[path])]
        if set(arrays) <= set(with_rows) and _can_split(batch):
            return SampleMixing.SPLITTABLE
        is_certain = exceeds_halves or (changes_rows and not self._is_random)
        return SampleMixing.UNSPLITTABLE if is_certain else SampleMixing.NONE

    def _batch(self, indices: Any) -> Any:
        with rolled_back(*self._state):
            seed_from_text("trial")
            before = RngState.capture().digest()
            batch = self._make(list(indices))
            self._is_random |= RngState.capture().digest() != before
        return batch

    def _lengths_with_halves(self, run: int) -> list[tuple[int, ...]]:
        """Each axis of each field: its length in a batch and in two halves, which take runs in turn."""
        whole_batch = range(self._count // (2 * run) * 2 * run)
        halves = ([index for index in whole_batch if index // run % 2 == turn] for turn in range(2))
        if not whole_batch:
            return []
        whole, first, second = (_shapes(flatten(self._batch(part))) for part in (whole_batch, *halves))
        paths = whole.keys() & first.keys() & second.keys()
        growing = tuple(f"{path}/" for path in paths if whole[path] != first[path])  # As a list of samples.
        paths = {path for path in paths if not path.startswith(growing)}
        return [axis for path in paths for axis in zip(whole[path], first[path], second[path], strict=False)]

    def _exceeds_halves(self, lengths: tuple[int, ...]) -> bool:
        whole, *halves = lengths
        is_padded = abs(whole - 2 * max(halves)) <= _SLACK  # And then flattened.
        margin = _RANDOM_MARGIN if self._is_random else 1
        return whole > margin * sum(halves) + _SLACK and not is_padded


def _keeps_rows(first: Fields, second: Fields, paths: list[str], count: int) -> bool:
    """Whether at least `count` samples have the same rows in two batches, wherever they stand.

    Batches that are padded differently tell nothing, and nor do fields that hold positions in the batch.
    """
    if _shapes(first) != _shapes(second):
        return True
    paths = [path for path in paths if not (_are_positions(first[path]) and _are_positions(second[path]))]
    if not paths:
        return True
    rows = [Counter(zip(*(_rows(batch[path]) for path in paths), strict=True)) for batch in (first, second)]
    return (rows[0] & rows[1]).total() >= count


def _shapes(batch: Fields) -> dict[str, tuple[int, ...]]:
    """Each field's shape. That of a sparse tensor ends with its number of values."""
    shapes: dict[str, tuple[int, ...]] = {}
    for path, field in batch.items():
        if not _is_array(field):
            shapes[path] = (len(field),)
        elif isinstance(field, torch.Tensor) and field.layout is not torch.strided:
            shapes[path] = (*field.shape, len(field.to_sparse_coo().coalesce().values()))
        else:
            shapes[path] = tuple(field.shape)
    return shapes


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _has_rows(field: Any, doubled: Any, samples: int) -> bool:
    """Whether a field is a dense array with a row for each sample, in a batch twice as large too."""
    is_dense = getattr(field, "layout", torch.strided) == torch.strided
    if not (_is_array(field) and _is_array(doubled) and is_dense):
        return False
    return (*field.shape[:1], *doubled.shape[:1]) == (samples, 2 * samples)


def _as_array(field: Any) -> np.ndarray:
    return field.detach().cpu().double().numpy() if isinstance(field, torch.Tensor) else field


def _rows(field: Any) -> list[bytes]:
    return [np.asarray(row).tobytes() for row in _as_array(field)]


def _are_positions(field: Any) -> bool:
    """Whether these may be where each sample starts, or where it stood before sorting."""
    array = _as_array(field)
    if array.ndim != 1 or array.dtype.kind not in "iuf" or (array != array.round()).any():
        return False
    return are_offsets(np.sort(array).astype(int))


def _can_split(batch: Any) -> bool:
    try:
        split_batch.count_samples(batch)
    except UnsplittableError:
        return False
    return True
