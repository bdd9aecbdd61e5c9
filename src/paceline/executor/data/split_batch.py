"""Cuts a joint batch into the ranks' shares, in order: its indices, or a batch that is already collated."""

import functools
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np
import torch

from paceline.errors import PacelineError
from paceline.executor.data.share import ShareContext
from paceline.util import tree
from paceline.util.callsite import caller
from paceline.values.ragged import Ragged

MIN_SAMPLES = 2  # Batch normalisation refuses to train on one.

_ONLY_TENSORS = frozenset([torch.Tensor])
_PLAIN = (str, bytes, int, float, complex, np.generic, type(None))


class UnsplittableError(PacelineError, ValueError):
    """A ready-made batch cannot be cut into shares. It is made from a phrase that says what cannot."""

    def explained(self) -> "UnsplittableError":
        """The error as the program gets it."""
        return UnsplittableError(
            f"Cannot split {self}. The loop is at {caller()}. Pass the DataLoader itself, whose indices can "
            "be split, or name the sample axis with dim=. For several loaders, zip a loop over each. If each "
            "rank has its own data, pass sharded=True."
        )


class Split(NamedTuple):
    """How a joint batch of some size is cut in order, as one rank sees it."""

    part: slice  # This rank's samples. A filler repeats the first ones.
    is_filler: bool
    samples: int
    filler_ranks: tuple[int, ...]
    sizes: tuple[int, ...]

    def context(self) -> ShareContext:
        """A new context for such a share."""
        return ShareContext(self.is_filler, self.samples, self.filler_ranks, self.sizes)


@functools.lru_cache(maxsize=1024)
def split(samples: int, rank: int, ranks: int) -> Split:
    """This rank's part of a joint batch of so many samples."""
    shares = in_order(samples, ranks)
    own = shares[rank]
    part = slice(own.start, own.stop) if own else slice(0, MIN_SAMPLES)
    return Split(
        part=part,
        is_filler=not own,
        samples=len(range(samples)[part]),
        filler_ranks=tuple(other for other, share in enumerate(shares) if not share),
        sizes=tuple(map(len, shares)),
    )


def in_order(samples: int, ranks: int) -> list[range]:
    """Every rank's positions in a joint batch. The first ranks take what does not divide evenly."""
    each, extra = divmod(samples, ranks)
    starts = [rank * each + min(rank, extra) for rank in range(ranks + 1)]
    return [range(starts[rank], starts[rank + 1]) for rank in range(ranks)]


def count_samples(batch: Any, dim: int = 0) -> int:
    """The length of the sample axis of a batch's tensors: `dim`, or the last of a tensor that has fewer.

    Raises:
        UnsplittableError: If they disagree on it, if there are none, or if the batch holds other objects.
    """
    if not dim and _is_flat(batch):
        counts = {tensor.shape[0] for tensor in _items(batch)}
        if len(counts) == 1:
            return counts.pop()
    lengths: dict[str, int] = {}
    for path, leaf in tree.leaves_with_paths(batch, "batch", _is_leaf):
        if _has_rows(leaf):
            lengths[path] = len(leaf) if isinstance(leaf, Ragged) else leaf.shape[_axis(leaf, dim)]
        elif not isinstance(leaf, (torch.Tensor, np.ndarray, list, tuple, *_PLAIN)):
            raise UnsplittableError(f"{path}, a {type(leaf).__name__}")
    if len(set(lengths.values())) != 1:
        found = ", ".join(f"{path} has {length}" for path, length in lengths.items()) or "it has no tensors"
        raise UnsplittableError(f"this batch along dimension {dim}: {found}")
    return next(iter(lengths.values()))


def has_samples(batch: Any) -> bool:
    """Whether a value holds more than plain values, such as a batch's number."""
    return not _is_plain(batch)


def list_lengths(batch: Any) -> dict[str, int]:
    """The length of each list of plain values in a batch, by its path."""
    if _is_flat(batch):
        return {}
    leaves = tree.leaves_with_paths(batch, "batch", _is_leaf)
    return {path: len(leaf) for path, leaf in leaves if isinstance(leaf, (list, tuple))}


def take(batch: Any, samples: int, part: slice, dim: int = 0, whole: Container[str] = ()) -> Any:
    """A part of a batch. A list of plain values with one for each sample, such as names, is cut as well.

    Args:
        whole: The paths of lists that belong to the whole batch, however long they are.
    """
    if not dim and _is_flat(batch):
        if type(batch) is dict:
            return {name: tensor[part] for name, tensor in batch.items()}
        return type(batch)([tensor[part] for tensor in batch])
    paths = (path for path, _ in tree.leaves_with_paths(batch, "batch", _is_leaf))

    def cut(leaf: Any) -> Any:
        is_whole = bool(whole) and next(paths) in whole
        if isinstance(leaf, (list, tuple, Ragged)):
            return leaf[part] if len(leaf) == samples and not is_whole else leaf
        if not _has_rows(leaf):
            return leaf
        axis = _axis(leaf, dim)
        own = leaf[(slice(None),) * axis + (part,)]
        if not axis:
            return own
        return own.contiguous() if isinstance(own, torch.Tensor) else np.ascontiguousarray(own)  # For `view`.

    return tree.map_leaves(cut, batch, _is_leaf)


def _axis(values: torch.Tensor | np.ndarray, dim: int) -> int:
    """Labels of shape [batch] go with inputs of shape [time, batch]."""
    return min(dim, values.ndim - 1)


def _is_flat(batch: Any) -> bool:
    """Whether a batch is the usual list, tuple or dict of tensors, which needs no walk."""
    if type(batch) not in (tuple, list, dict):
        return False
    items = _items(batch)
    return _ONLY_TENSORS.issuperset(map(type, items)) and all(map(torch.Tensor.dim, items))


def _items(batch: Any) -> Any:
    return batch.values() if type(batch) is dict else batch


def _has_rows(value: Any) -> bool:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return value.ndim > 0
    return isinstance(value, Ragged)


def _is_leaf(value: Any) -> bool:
    """Whether a value is a tensor, or a list of plain values, which is cut or kept whole."""
    if isinstance(value, (list, tuple)):
        return not hasattr(value, "_fields") and _is_plain(value)
    return isinstance(value, torch.Tensor)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, (list, tuple)):
        return all(map(_is_plain, value))
    return isinstance(value, _PLAIN)
