"""Keeps a copy of the samples of a loader's first batch, so that trials need to load none of their own."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader

from paceline._torch.training.dataloader import pin_memory
from paceline.collectives.group import Group
from paceline.executor.data import loaders, split_batch
from paceline.executor.data.by_length import transfer
from paceline.executor.data.share import Share, ShareContext


class FirstBatch:
    """Loads one loop's shares, and keeps the first one's samples as they were before they were collated."""

    def __init__(self, loader: DataLoader, indices: Iterator[Share]) -> None:
        self._loader = loader
        self._indices = indices
        self._packed = b""
        self._context: ShareContext | None = None

    def load(self, collate: loaders.Collate) -> Iterator[Share]:
        """See `loaders.Load`."""
        for share in loaders.split_shares(self._loader, self._indices, _CopyingCollate(collate)):
            if type(share.batch) is not _WithSamples:
                yield share
                continue
            if self._context is None:
                self._packed = share.batch.packed
                self._context = share.context
            yield Share(share.batch.batch, share.context)

    def joint_samples(self, group: Group) -> list[Any]:
        """On rank 0, the first joint batch's samples if they can be moved. Else none. All ranks call it."""
        context = self._context or ShareContext()
        count = context.joint_samples or 0
        wanted = [range(count)] + [range(0)] * (group.size - 1)

        def own() -> list[Any]:
            return [] if context.is_filler else transfer.unpack(self._packed)

        samples = transfer.move(group, own, split_batch.in_order(count, group.size), wanted)
        self._packed = b""
        return samples or []


@dataclass
class _WithSamples:
    """A batch, and its samples as a pickle, which is empty if there can be none."""

    batch: Any
    packed: bytes

    def pin_memory(self) -> "_WithSamples":
        """Called by a `DataLoader` that pins its batches."""
        return _WithSamples(pin_memory(self.batch), self.packed)


@dataclass
class _CopyingCollate:
    """A collate function that adds its samples to the first batch that it makes in a process."""

    collate: loaders.Collate
    is_first: bool = field(default=True, compare=False)  # Persistent workers stay while functions are equal.

    def __call__(self, samples: Any) -> Any:
        if not self.is_first:
            return self.collate(samples)
        self.is_first = False
        packed = b""
        with contextlib.suppress(Exception):  # Pickling runs the program's code.
            packed = transfer.pack(samples)
        return _WithSamples(self.collate(samples), packed)
