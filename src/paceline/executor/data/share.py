"""A rank's share of a joint batch, and what a step, `fetch` or batch norm must know about it."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Placement(NamedTuple):
    """Where the samples of shares by length stand in the joint batch."""

    shares: list[list[int]]  # For each rank, its samples' positions.
    dimensions: list[dict[str, int]]  # For each of this rank's samples, its lengths by name.


class PaddedField(NamedTuple):
    """A tensor of a batch that the collate function pads to the longest sample."""

    path: str
    sample_axis: int
    axis: int
    is_left: bool
    value: float


@dataclass(eq=False)
class Padding:
    """How a loader pads its batches."""

    fields: list[PaddedField]
    checks_left: int = 2  # The steps after whose backward pass ranks compare what they have found.
    result_checks_left: int = 4  # The calls of `fetch` and `sum` before which they do.
    is_evaluated: bool = False  # Whether a batch has been watched in a loop without autograd.


@dataclass(eq=False, slots=True)
class ShareContext:
    """The facts about one share. A filler stands in where a rank has no samples, and counts for nothing.

    `filler_ranks`, `sizes` and whether there is a `placement` are the same on all synchronous ranks. What is
    decided from them, such as an error, is therefore decided alike.
    """

    is_filler: bool = False
    samples: int | None = None  # In this rank's share. None where the batch does not tell.
    filler_ranks: tuple[int, ...] = ()
    sizes: tuple[int | None, ...] = ()  # Every rank's number of samples.
    placement: Placement | None = None  # None for shares in order.
    padding: Padding | None = None  # If the share may be padded less than the joint batch.
    dim: int = 0  # The sample axis, as `batches` was told. A collate function may put it elsewhere.

    # Where the context is that of a tensor which cannot be tied to one share:
    has_unknown_order: bool = False  # It is from one of several batches with shares by length.
    may_span_batches: bool = False  # Its rows may have been collected over a loop that has ended.

    # Whether `gather` has joined floats of this share, which a loss may compare with this rank's own:
    gathered_with_grad: bool = False
    gathered_without_grad: bool = False

    @property
    def is_irregular(self) -> bool:
        """Whether any rank has a filler, or shares are by length."""
        return bool(self.filler_ranks or self.placement)

    @property
    def real_sizes(self) -> list[int] | None:
        """The sizes of the shares that are no fillers, or None if one does not tell its own."""
        real = [size for rank, size in enumerate(self.sizes) if rank not in self.filler_ranks]
        known = [size for size in real if size is not None and size >= 0]
        return known if self.sizes and len(known) == len(real) else None

    @property
    def joint_samples(self) -> int | None:
        """The joint batch's size, or None if a rank's share does not tell its own."""
        sizes = self.real_sizes
        return None if sizes is None else sum(sizes)


class Share(NamedTuple):
    """This rank's part of a joint batch."""

    batch: Any  # Or its indices, before it is loaded.
    context: ShareContext


class ZippedShare(NamedTuple):
    """This rank's part of an item of a `zip`, whose members are batches of different sizes."""

    batch: tuple[Any, ...]
    members: list[Share]  # Those that hold samples.


def local_share(batch: Any, samples: int | None, is_filler: bool = False) -> Share:
    """A share of this rank's own data, with nothing known of the other ranks'."""
    return Share(batch, ShareContext(is_filler, samples, (0,) if is_filler else (), (samples,)))
