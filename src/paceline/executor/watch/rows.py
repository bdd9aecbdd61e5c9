"""`RowMap`: which sample owns each entry of a tensor, and the few ways in which operators change that."""

import functools
from builtins import len  # The original, which is faster than a watched step's.
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from paceline.executor.watch.mixing import Reason, SamplesMix

# The owner of an entry that no sample is known to have gone into. It may meet any sample.
NOBODY = -1
OWNER_TYPE = np.int32

Axes = tuple[int, ...]


class RowMap:
    """Where the samples lie in a tensor. It is never changed, and its methods may return itself.

    Attributes:
        owners: Each entry's sample. It broadcasts to the tensor, with size 1 wherever that is enough.
        axes: The *sample axes*: dimensions along which samples lie. They follow from the operators and not
            from the data, so that ranks agree on them even where a share or a selection has only one sample.
            A tensor without any is a single sample's, or else its layout is unknown.
        is_known: Whether any entry has an owner.
    """

    __slots__ = ("_samples", "axes", "is_known", "owners", "reshaped")

    def __init__(self, owners: np.ndarray, axes: Axes, is_known: bool | None = None) -> None:
        self.owners = owners
        self.axes = axes
        self.is_known = bool(owners.max() > NOBODY) if is_known is None else is_known
        self._samples: frozenset[int] | None = None
        self.reshaped: dict[object, RowMap] = {}  # A cache: every layer of a model repeats the same views.

    def __repr__(self) -> str:
        return f"RowMap({self.owners.tolist()}, axes={self.axes})"

    @property
    def ndim(self) -> int:
        """The tensor's number of dimensions."""
        return self.owners.ndim

    @property
    def is_single(self) -> bool:
        """Whether the tensor is one sample's, taken out of the batch as a loop over the samples does."""
        return self.is_known and not self.axes

    def samples(self) -> frozenset[int]:
        """The samples that own any entry."""
        if self._samples is None:
            flat = self.owners.ravel()
            run_ends = flat[:-1][flat[:-1] != flat[1:]]  # Far fewer to sort.
            self._samples = frozenset([*np.unique(run_ends).tolist(), int(flat[-1])]) - {NOBODY}
        return self._samples

    def same_as(self, other: "RowMap") -> bool:
        """Whether both say the same."""
        if self is other:
            return True
        if self.axes != other.axes or self.owners.shape != other.owners.shape:
            return False
        return self.owners.tobytes() == other.owners.tobytes()

    def anonymous(self) -> "RowMap":
        """The same axes, without owners."""
        return unknown(self.ndim, self.axes)

    def moved(self, targets: Sequence[int | None], ndim: int) -> "RowMap":
        """The rows of a result with `ndim` dimensions, in which each dimension `d` has become `targets[d]`.

        Raises:
            SamplesMix: A sample axis has no target, which means that the operator works along it.
        """
        key = (tuple(targets), ndim)
        if key in self.reshaped:
            return self.reshaped[key]
        if key == (tuple(range(self.ndim)), self.ndim):
            return self
        if any(targets[axis] is None for axis in self.axes):
            raise SamplesMix(Reason.ACROSS)
        dropped = tuple(dim for dim, target in enumerate(targets) if target is None)
        kept = [target for target in targets if target is not None]
        owners = np.asarray(self.owners.max(dropped)) if dropped else self.owners
        if owners.size < self.owners.size and conflict(self.owners, self.owners.max(dropped, keepdims=True)):
            raise SamplesMix(Reason.ACROSS)
        shape = [1] * ndim
        for target, size in zip(kept, owners.shape, strict=True):
            shape[target] = size
        owners = owners.transpose(sorted(range(len(kept)), key=kept.__getitem__)).reshape(shape)
        axes = tuple(
            sorted(target for dim, target in enumerate(targets) if dim in self.axes and target is not None)
        )
        self.reshaped[key] = RowMap(owners, axes, self.is_known)
        return self.reshaped[key]

    def broadcast(self, ndim: int) -> "RowMap":
        """With new leading dimensions, up to `ndim`."""
        return self if ndim == self.ndim else self.moved(range(ndim - self.ndim, ndim), ndim)

    def leading(self, count: int, ndim: int) -> "RowMap":
        """For an operator that keeps the first `count` dimensions, and works on the others."""
        if (
            ndim == self.ndim
            and self.axes
            and self.axes[-1] < count
            and max(self.owners.shape[count:], default=1) == 1
        ):
            return self
        return self.moved([dim if dim < count else None for dim in range(self.ndim)], ndim)

    def without(self, dims: Collection[int], keepdim: bool = True) -> "RowMap":
        """For an operator that works along `dims`, and with `keepdim=False` removes them."""
        if keepdim and not any(dim in self.axes or self.owners.shape[dim] > 1 for dim in dims):
            return self
        kept = [dim for dim in range(self.ndim) if dim not in dims]
        targets = {dim: dim if keepdim else index for index, dim in enumerate(kept)}
        return self.moved([targets.get(dim) for dim in range(self.ndim)], self.ndim if keepdim else len(kept))

    def spread(self, shape: Sequence[int], dims: Iterable[int]) -> np.ndarray:
        """The owners, at the full size that the tensor's `shape` gives in `dims`."""
        sizes = list(self.owners.shape)
        for dim in dims:
            sizes[dim] = shape[dim]
        return np.broadcast_to(self.owners, sizes)


@functools.cache
def unknown(ndim: int, axes: Axes = ()) -> RowMap:
    """Rows without owners."""
    return RowMap(np.full((1,) * ndim, NOBODY, OWNER_TYPE), axes, is_known=False)


def single(sample: int, ndim: int) -> RowMap:
    """The rows of a tensor that is all one sample's."""
    return RowMap(np.full((1,) * ndim, sample, OWNER_TYPE), (), is_known=True)


def along(dim: int, ndim: int, owners: np.ndarray) -> RowMap:
    """Rows with one sample axis, whose entries have these `owners`."""
    return from_owners(owners.reshape([-1 if each == dim else 1 for each in range(ndim)]), (dim,))


def from_owners(owners: np.ndarray, axes: Iterable[int] = ()) -> RowMap:
    """Rows in their smallest form. Any dimension along which samples differ is added to `axes`."""
    found = set(axes)
    owners = np.asarray(owners, OWNER_TYPE)
    if not owners.size:
        return unknown(owners.ndim, tuple(sorted(found)))
    for dim, size in enumerate(owners.shape):
        if size == 1:
            continue
        highest = owners.max(dim, keepdims=True)
        differs = owners != highest
        if not differs.any():
            owners = highest
        elif dim not in found and (differs & (owners != NOBODY)).any():
            found.add(dim)
    return RowMap(owners, tuple(sorted(found)))


def conflict(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two different samples meet anywhere."""
    differs = first != second
    return bool(differs.any() and (differs & (first != NOBODY) & (second != NOBODY)).any())


def merge(operands: Sequence[RowMap], ndim: int) -> RowMap:
    """The rows of a result in which the operands' entries meet as they broadcast.

    Raises:
        SamplesMix: Different samples meet.
    """
    merged = operands[0].broadcast(ndim)
    for operand in operands[1:]:
        merged = _merge_two(merged, operand.broadcast(ndim))
    return merged


def _merge_two(first: RowMap, second: RowMap) -> RowMap:
    if first.same_as(second):
        return first
    if not (first.is_known and second.is_known):
        if first.is_known or second.is_known:
            return first if first.is_known else second
        return unknown(first.ndim, tuple(sorted({*first.axes, *second.axes})))
    if conflict(first.owners, second.owners):
        raise SamplesMix(Reason.PAIRS)
    return from_owners(np.maximum(first.owners, second.owners), {*first.axes, *second.axes})


def guess(source: RowMap, source_shape: Sequence[int], shape: Sequence[int]) -> RowMap:
    """The rows of a result known only by its shape: the source's, if its sample axes are in place."""
    ndim = len(shape)
    if source.is_single:
        return single(int(source.owners.max()), ndim)
    if source.axes and all(axis < ndim and shape[axis] == source_shape[axis] for axis in source.axes):
        return source.leading(source.axes[-1] + 1, ndim)
    return unknown(ndim)
