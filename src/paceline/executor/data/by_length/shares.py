"""The loop over shares by length: ranks load their shares in order, compare lengths, and trade samples."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

from paceline._torch.training.dataloader import pin_memory
from paceline.collectives.group import Group
from paceline.collectives.objects import IntAllGather
from paceline.executor.data import batch_context, loaders
from paceline.executor.data.by_length import collation, lengths, partition, transfer
from paceline.executor.data.by_length.collation import Collate, Collation
from paceline.executor.data.by_length.lengths import Cost
from paceline.executor.data.share import Placement, Share, ShareContext
from paceline.executor.data.split_batch import in_order

# A loader's worker sends samples of one size along only if that is cheap. More are rarely equal by chance.
_MAX_EQUAL_SAMPLES = 16
_MAX_EQUAL_SIZE = 1 << 16

# The rows of an array of sizes, which has a column for each sample. A size that is not known is NaN.
_AS_LOADED = 0
_AS_COLLATED = 1


def applies_to(loader: DataLoader, cost: Cost | None) -> bool:
    """Whether a loop that begins now may get shares by length.

    By default evaluation does not, so that `fetch` can join any rows in order. Nor does a loader with
    PyTorch's own collate function, whose samples must be of one size.
    """
    return cost is not None or (torch.is_grad_enabled() and loader.collate_fn is not default_collate)


@dataclass
class _LoadedShare:
    """A share in order, as the loader delivers it. Only a loader's worker may have collated it."""

    sizes: np.ndarray | None  # None if the samples cannot move.
    content: Any  # The samples, a worker's batch, or None if a worker sends only `packed`.
    is_collated: bool = False
    packed: bytes = b""  # A worker's samples.
    is_to_be_pinned: bool = False

    def samples(self) -> Any:
        """The samples before they were collated."""
        return transfer.unpack(self.packed) if self.packed else self.content

    def pin_memory(self) -> "_LoadedShare":
        """Called by a `DataLoader` that pins its batches."""
        self.is_to_be_pinned = True
        if self.is_collated:
            self.content = pin_memory(self.content)
        return self


@dataclass(frozen=True)
class _MeasuringCollate:
    """The collate function of the loader's copy. It measures the samples, and keeps them for a trade."""

    collate: Collate
    cost: Cost | None
    is_batched: bool  # Whether the data set has `__getitems__`.

    def __call__(self, samples: Any) -> _LoadedShare:
        sizes = self._sizes(samples) if self._are_samples(samples) else None
        if get_worker_info() is None:
            return _LoadedShare(sizes, samples)
        packed = b""
        if sizes is not None and _may_move(sizes):
            with contextlib.suppress(Exception):  # They cannot be pickled, and stay on this rank.
                packed = transfer.pack(samples)
        if packed and self.cost is not None:  # The collate function may load the data: it runs only once.
            return _LoadedShare(sizes, None, packed=packed)
        return _LoadedShare(sizes if packed else None, self.collate(samples), is_collated=True, packed=packed)

    def _are_samples(self, samples: Any) -> bool:
        """`__getitems__` may return a ready-made batch, even as a list of its columns."""
        if type(samples) is not list or not samples:
            return False
        shapes = (lengths.shape_of(sample) or () for sample in samples)
        return not (self.is_batched and all(shape[:1] == (len(samples),) for shape in shapes))

    def _sizes(self, samples: list[Any]) -> np.ndarray | None:
        if self.cost is not None:
            costs = [lengths.checked_cost(self.cost, sample) for sample in samples]
            return np.array([costs, costs])
        try:
            numbers, characters = lengths.sizes(samples).tolist()
            is_text = sum(characters) > sum(numbers)
            if (is_text or len(set(numbers)) > 1) and lengths.is_unloaded(samples[0]):
                return None
            sizes = np.array([numbers, [np.nan] * len(samples)])
            if is_text:  # Only the collate function knows how many tokens it keeps of a text.
                sizes[_AS_COLLATED] = collation.collated_sizes(self.collate, samples)
        except Exception:  # Samples of the program's own types, and its collate function.
            return None
        return sizes


class _Trade(NamedTuple):
    """This rank's samples after a trade, and where all ranks' stand in the joint batch."""

    samples: list[Any]
    placement: Placement


class SharesByLength:
    """One loop's shares of a `DataLoader`'s batches. Every rank goes through them at the same time."""

    def __init__(self, loader: DataLoader, load: loaders.Load, group: Group, cost: Cost | None) -> None:
        self._loader = loader
        self._load = load
        self._group = group
        self._cost = cost
        self._own_sizes = torch.empty(0)
        self._all_sizes = torch.empty(0)

    def __iter__(self) -> Iterator[Share]:
        collate = self._loader.collate_fn
        measure = _MeasuringCollate(collate, self._cost, hasattr(self._loader.dataset, "__getitems__"))
        for loaded, context in self._load(measure):
            trade = self._trade(loaded, sum(filter(None, context.sizes)))
            if trade is None and loaded.is_collated:
                yield Share(loaded.content, context)
                continue
            batch = collate(loaded.samples() if trade is None else trade.samples)
            if trade is not None:
                sizes = tuple(map(len, trade.placement.shares))
                context = ShareContext(samples=len(trade.samples), sizes=sizes, placement=trade.placement)
            yield Share(pin_memory(batch) if loaded.is_to_be_pinned else batch, context)

    def _trade(self, loaded: _LoadedShare, joint_samples: int) -> _Trade | None:
        """Trade samples with the other ranks, or return None on all of them if shares stay in order."""
        group = self._group
        if joint_samples <= group.size:
            return None
        held = in_order(joint_samples, group.size)
        joint_lengths = self._joint_lengths(loaded, held)
        if joint_lengths is None or partition.are_alike(joint_lengths):
            return None
        kind = self._probe(loaded, held, joint_lengths) if self._cost is None else Collation.PADS
        if kind is Collation.OTHER:
            return None
        shares = partition.by_length(joint_lengths, group.size, is_padded=kind is Collation.PADS)
        if shares is None:
            return None
        samples = transfer.move(group, loaded.samples, held, shares)
        if not samples:
            return None
        return _Trade(samples, Placement(shares, [lengths.dimensions(sample) for sample in samples]))

    def _joint_lengths(self, loaded: _LoadedShare, held: list[range]) -> list[float] | None:
        """The joint batch's lengths, or None on all ranks if any must keep its samples."""
        shape = (2, len(held[0]))  # The first share is the largest.
        if self._own_sizes.shape != shape:
            self._own_sizes = torch.zeros(shape, dtype=torch.float64)
            self._all_sizes = self._own_sizes.repeat(len(held), 1, 1)
        own = self._own_sizes.numpy()
        count = len(held[self._group.rank])
        # Loops that run side by side may pair their samples by position.
        if loaded.sizes is None or loaded.sizes.shape[1] != count or batch_context.count_loops() > 1:
            own[:] = np.nan
        else:
            own[:, :count] = loaded.sizes
        self._group.exchange("the samples' lengths", self._all_sizes, self._own_sizes)
        parts = zip(self._all_sizes.numpy(), held, strict=True)
        return _best_known(np.concatenate([sizes[:, : len(share)] for sizes, share in parts], axis=1))

    def _probe(self, loaded: _LoadedShare, held: list[range], joint_lengths: list[float]) -> Collation:
        """What the collate function does with this batch's samples, from the shortest to the longest.

        Rank 0 tries it for every batch: a verdict kept from an earlier one could differ in a resumed job.
        """
        ascending = np.argsort(joint_lengths, kind="stable")
        evenly_spaced = np.linspace(0, len(ascending) - 1, min(len(ascending), collation.PROBED_SAMPLES))
        chosen = ascending[evenly_spaced.astype(int)].tolist()
        positions = sorted(chosen)
        wanted = [positions] + [[]] * (len(held) - 1)
        samples = transfer.move(self._group, loaded.samples, held, wanted)
        if samples is None:
            return Collation.OTHER
        verdict = Collation.OTHER
        if samples:
            by_position = dict(zip(positions, samples, strict=True))
            verdict = collation.probe(self._loader.collate_fn, [by_position[position] for position in chosen])
        return Collation(IntAllGather(self._group, "the kind of collate function").exchange(verdict)[0])


def _best_known(sizes: np.ndarray) -> list[float] | None:
    """The sizes as collated if all are known, or else as loaded if all of those are."""
    for row in (_AS_COLLATED, _AS_LOADED):
        values = sizes[row].tolist()
        if not math.isnan(sum(values)):
            return values
    return None


def _may_move(sizes: np.ndarray) -> bool:
    """Whether a loader's worker should send these samples along with their batch."""
    known = _best_known(sizes) or []
    is_small = len(known) <= _MAX_EQUAL_SAMPLES and sum(known) <= _MAX_EQUAL_SIZE
    return is_small or not partition.are_alike(known)
