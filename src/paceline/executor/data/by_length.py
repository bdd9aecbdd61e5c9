"""Shares by length: ranks load their shares in order, compare lengths, and trade samples before collating."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory

from paceline.collectives.group import Group
from paceline.collectives.objects import Marks
from paceline.executor.data import batch_context, collation, lengths, loaders, partition, transfer
from paceline.executor.data.batch_context import Share
from paceline.executor.data.collation import Collate, Collation
from paceline.executor.data.lengths import Cost
from paceline.executor.data.row_order import Placement
from paceline.executor.data.split_batch import in_order

# A loader's worker sends samples of one size along only if that is cheap. More are rarely equal by chance.
_MAX_EQUAL_SAMPLES, _MAX_EQUAL_SIZE = 16, 1 << 16


def applies_to(loader: DataLoader, cost: Cost | None) -> bool:
    """Whether a loop that begins now may get shares by length.

    By default evaluation does not, so that `fetch` can join any rows in order. Nor does a loader with
    PyTorch's own collate function, whose samples must be of one size.
    """
    return cost is not None or (torch.is_grad_enabled() and loader.collate_fn is not default_collate)


@dataclass
class _Loaded:
    """A share in order, as the loader delivers it. Only a loader's worker may have collated it."""

    sizes: np.ndarray | None  # Two rows: as loaded, and as collated or NaN. None if the samples cannot move.
    content: Any  # The samples, a worker's batch, or None if a worker sends only `packed`.
    is_collated: bool = False
    packed: bytes = b""  # A worker's samples.
    pins: bool = False

    def samples(self) -> Any:
        return transfer.unpack(self.packed) if self.packed else self.content

    def pin_memory(self) -> "_Loaded":
        """Called by a `DataLoader` that pins its batches."""
        self.pins = True
        if self.is_collated:
            self.content = pin_memory(self.content)
        return self


@dataclass(frozen=True)
class _Measure:
    """The collate function of the loader's copy."""

    collate: Collate
    cost: Cost | None
    is_batched: bool  # Whether the data set has `__getitems__`.

    def __call__(self, samples: Any) -> _Loaded:
        sizes = self._sizes(samples) if self._are_samples(samples) else None
        if get_worker_info() is None:
            return _Loaded(sizes, samples)
        packed = b""
        if sizes is not None and _may_move(sizes):
            with contextlib.suppress(Exception):  # They stay on this rank.
                packed = transfer.pack(samples)
        if packed and self.cost is not None:  # The collate function may load the data: it runs only once.
            return _Loaded(sizes, None, False, packed)
        return _Loaded(sizes if packed else None, self.collate(samples), True, packed)

    def _are_samples(self, samples: Any) -> bool:
        """`__getitems__` may return a ready-made batch, even as a list of its columns."""
        if type(samples) is not list or not samples:
            return False
        shapes = (lengths.shape_of(sample) or () for sample in samples)
        return not (self.is_batched and all(shape[:1] == (len(samples),) for shape in shapes))

    def _sizes(self, samples: list[Any]) -> np.ndarray | None:
        if self.cost is not None:
            return np.array([[lengths.stated(self.cost, sample) for sample in samples]] * 2)
        try:
            sizes = lengths.sizes(samples)
            numbers, characters = sizes.tolist()
            is_text = sum(characters) > sum(numbers)
            if (is_text or len(set(numbers)) > 1) and lengths.is_unloaded(samples[0]):
                return None
            # Only the collate function knows how many tokens it keeps of a text.
            sizes[1] = collation.collated_sizes(self.collate, samples) if is_text else np.nan
        except Exception:  # Samples of the program's own types, and its collate function.
            return None
        return sizes


class SharesByLength:
    """One loop's shares of a `DataLoader`'s batches. Every rank goes through them at the same time."""

    def __init__(self, loader: DataLoader, group: Group, cost: Cost | None) -> None:
        self._loader, self._group, self._cost = loader, group, cost
        self._own = self._all = torch.empty(0)

    def __iter__(self) -> Iterator[Share]:
        collate = self._loader.collate_fn
        measure = _Measure(collate, self._cost, hasattr(self._loader.dataset, "__getitems__"))
        for share in loaders.split(self._loader, self._group, False, measure):
            loaded: _Loaded = share.batch
            samples, placement = self._trade(loaded, share.joint_samples)
            if samples is None and loaded.is_collated:
                yield share._replace(batch=loaded.content)
                continue
            batch = collate(loaded.samples() if samples is None else samples)
            count = share.samples if samples is None else len(samples)
            yield Share(pin_memory(batch) if loaded.pins else batch, share.is_filler, count, placement)

    def _trade(self, loaded: _Loaded, count: int) -> tuple[list[Any] | None, Placement | None]:
        """This rank's new samples and where they stand in the joint batch, unless shares stay in order."""
        group = self._group
        if count <= group.size:
            return None, None
        held = in_order(count, group.size)
        joint = self._joint_lengths(loaded, held)
        if joint is None or partition.are_alike(joint):
            return None, None
        kind = self._probe(loaded, held, joint) if self._cost is None else Collation.PADS
        if kind is Collation.OTHER:
            return None, None
        shares = partition.by_length(joint, group.size, kind is Collation.PADS)
        samples = shares and transfer.move(group, loaded.samples, held, shares)
        if not (shares and samples):
            return None, None
        return samples, Placement(shares, [lengths.dimensions(sample) for sample in samples])

    def _joint_lengths(self, loaded: _Loaded, held: list[range]) -> list[float] | None:
        """The joint batch's lengths, or None on all ranks if any must keep its samples."""
        if self._own.shape != (2, len(held[0])):
            self._own = torch.zeros(2, len(held[0]), dtype=torch.float64)
            self._all = self._own.repeat(len(held), 1, 1)
        own, count = self._own.numpy(), len(held[self._group.rank])
        # Loops that run side by side may pair their samples by position.
        if loaded.sizes is None or loaded.sizes.shape[1] != count or batch_context.loops() > 1:
            own[:] = np.nan
        else:
            own[:, :count] = loaded.sizes
        self._group.exchange("the samples' lengths", self._all, self._own)
        parts = zip(self._all.numpy(), held, strict=True)
        return _best_known(np.concatenate([sizes[:, : len(share)] for sizes, share in parts], 1))

    def _probe(self, loaded: _Loaded, held: list[range], joint: list[float]) -> Collation:
        """What the collate function does with this batch's samples, from the shortest to the longest.

        Rank 0 tries it for every batch: a verdict kept from an earlier one could differ in a resumed job.
        """
        ascending = np.argsort(joint, kind="stable")
        places = np.linspace(0, len(joint) - 1, min(len(joint), collation.PROBED_SAMPLES))
        chosen = ascending[places.astype(int)].tolist()
        wanted = [sorted(chosen)] + [[]] * (len(held) - 1)
        samples = transfer.move(self._group, loaded.samples, held, wanted)
        if samples is None:
            return Collation.OTHER
        found = Collation.OTHER
        if samples:
            found = collation.probe(self._loader.collate_fn, [samples[wanted[0].index(p)] for p in chosen])
        return Collation(Marks(self._group, "the kind of collate function").exchange(found)[0])


def _best_known(sizes: np.ndarray) -> list[float] | None:
    """The sizes as collated if all are known, or else as loaded."""
    return next((row for row in reversed(sizes.tolist()) if not math.isnan(sum(row))), None)


def _may_move(sizes: np.ndarray) -> bool:
    known = _best_known(sizes) or []
    is_small = len(known) <= _MAX_EQUAL_SAMPLES and sum(known) <= _MAX_EQUAL_SIZE
    return is_small or not partition.are_alike(known)
