"""`Ragged`: sequences of different lengths, without padding."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from paceline.values.arguments import as_integers, require_dense


class Ragged:
    """Sequences laid end to end: sequence `i` is `values[offsets[i]:offsets[i + 1]]`.

    It has a `len()`, and can be iterated over, indexed and sliced. Tensors are kept, not copied.

    Args:
        values: A dense tensor of all the sequences' elements.
        offsets: Integers that rise from 0 to `len(values)`. For sequences of sequences, a list of such
            *levels*, outermost first, each counting the sequences of the next.

    Raises:
        TypeError: `values` is not a dense tensor, or `offsets` are not integers.
        ValueError: The offsets decrease, or do not span what they count.
    """

    __slots__ = ("levels", "values")

    def __init__(self, values: Tensor, offsets: Any) -> None:
        self.values = require_dense(values, "values")
        self.levels = _as_levels(offsets, "offsets")
        count = len(values)
        counted = "rows of values"
        for level in reversed(self.levels):
            if not len(level) or level[0] != 0 or level[-1] != count:
                found = f"from {int(level[0])} to {int(level[-1])}" if len(level) else "be empty"
                raise ValueError(f"offsets must run from 0 to the {count} {counted}, not {found}.")
            if (level[1:] < level[:-1]).any():
                raise ValueError("offsets must not decrease: no length can be negative.")
            count = len(level) - 1
            counted = "sequences of the next level"

    @classmethod
    def from_lengths(cls, values: Tensor, lengths: Any) -> "Ragged":
        """Sequences of given lengths. It raises what the constructor does.

        Args:
            values: A dense tensor of all the sequences' elements.
            lengths: Each sequence's length, or a list of such levels, outermost first.
        """
        levels = _as_levels(lengths, "lengths")
        return cls(values, [torch.cat([level.new_zeros(1), level.cumsum(0)]) for level in levels])

    @classmethod
    def from_padded(cls, padded: Tensor, lengths: Any) -> "Ragged":
        """The inverse of `to_padded`: `padded[i, :lengths[i]]` for each i, level by level.

        Args:
            padded: A dense tensor with a dimension for the sequences, and one more for each level.
            lengths: Each sequence's length, or a list of such levels, outermost first.

        Raises:
            ValueError: The lengths do not fit the shape of `padded`.
        """
        values = require_dense(padded, "padded")
        levels = _as_levels(lengths, "lengths")
        for level in levels:
            if values.dim() < 2 or len(level) != len(values) or (level > values.shape[1]).any():
                raise ValueError(
                    f"{len(level)} lengths of up to {_longest(level)} do not fit padded sequences of shape "
                    f"{tuple(values.shape)}."
                )
            values = values[_length_mask(level.to(values.device), values.shape[1])]
        return cls.from_lengths(values, levels)

    @classmethod
    def from_nested(cls, nested: Tensor) -> "Ragged":
        """A copy of a nested tensor's members as sequences.

        Args:
            nested: A tensor made by `torch.nested`, of either layout.

        Raises:
            TypeError: It is not a nested tensor.
            ValueError: Its members differ in more than their first dimension.
        """
        if not isinstance(nested, Tensor) or not nested.is_nested:
            raise TypeError("from_nested takes a tensor made by torch.nested.")
        # In a jagged tensor, the size of the ragged dimension is symbolic.
        if nested.layout is torch.jagged and nested.is_contiguous() and type(nested.shape[1]) is not int:
            offsets = nested.offsets()  # type: ignore[attr-defined]
            return cls(nested.values()[offsets[0] : offsets[-1]].clone(), offsets - offsets[0])
        members = nested.unbind()
        if not members:
            return cls(nested.values(), [0])
        if any(not member.dim() or member.shape[1:] != members[0].shape[1:] for member in members):
            raise ValueError("The members of the nested tensor may differ only in their first dimension.")
        return cls.from_lengths(torch.cat(members), [len(member) for member in members])

    @property
    def offsets(self) -> Tensor:
        """The outermost offsets. `levels` holds them all."""
        return self.levels[0]

    @property
    def lengths(self) -> Tensor:
        """The outermost sequences' lengths."""
        return self.offsets.diff()

    def to_padded(self, padding: float = 0) -> Tensor:
        """A dense tensor with a dimension for each level, as long as that level's longest sequence.

        Args:
            padding: What fills the rest of each shorter sequence.
        """
        values = self.values
        for level in reversed(self.levels):
            lengths = level.diff().to(values.device)
            mask = _length_mask(lengths, _longest(lengths))
            values = values.new_full(mask.shape + values.shape[1:], padding).index_put_((mask,), values)
        return values

    def to_nested(self) -> Tensor:
        """A jagged nested tensor over the same values.

        Raises:
            ValueError: There is more than one level.
        """
        if len(self.levels) > 1:
            raise ValueError(f"A nested tensor has one level, not {len(self.levels)}. Use to_padded().")
        offsets = self.offsets.to(self.values.device)
        return torch.nested.nested_tensor_from_jagged(self.values, offsets, max_seqlen=_longest(self.lengths))

    def to(self, *args: Any, **kwargs: Any) -> "Ragged":
        """The same sequences on another device, or of another dtype. It takes what `Tensor.to` does."""
        values = self.values.to(*args, **kwargs)
        return Ragged(values, [level.to(values.device) for level in self.levels])

    def __len__(self) -> int:
        return self.levels[0].shape[0] - 1

    def __iter__(self) -> Iterator[Any]:
        if len(self.levels) == 1 and len(self):
            return iter(self.values.tensor_split(self.offsets[1:-1].tolist()))
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int | slice) -> Any:
        """A slice is a `Ragged`. One sequence has a level less, so at the last level it is a tensor."""
        if isinstance(index, slice):
            chosen = range(len(self))[index]
            if chosen.step != 1:
                return self._gather(as_integers(chosen, "index"))
            return _unchecked(*self._span(chosen.start, chosen.start + len(chosen)))
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"Index {index} is outside the {len(self)} sequences.")
        index %= len(self)
        values, (_, *inner_levels) = self._span(index, index + 1)
        return _unchecked(values, inner_levels) if inner_levels else values

    def _span(self, start: int, stop: int) -> tuple[Tensor, list[Tensor]]:
        """The values and levels of the outermost sequences from `start` to `stop`."""
        levels = []
        for level in self.levels:
            bounds = level[start : stop + 1]
            start, stop = int(level[start]), int(level[stop])
            levels.append(bounds - start)
        return self.values[start:stop], levels

    def _gather(self, chosen: Tensor) -> "Ragged":
        """A copy of the outermost sequences with these indices."""
        levels = []
        for level in self.levels:
            lengths = level.diff()[chosen]
            levels.append(lengths)
            # For each member of a chosen sequence, its index in the next level less its index in the result.
            shifts = (level[chosen] - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
            chosen = shifts + torch.arange(len(shifts), device=shifts.device)
        return Ragged.from_lengths(self.values[chosen.to(self.values.device)], levels)

    def __repr__(self) -> str:
        offsets = list(self.levels) if len(self.levels) > 1 else self.offsets
        return f"Ragged(values={self.values!r}, offsets={offsets!r})"


def _unchecked(values: Tensor, levels: list[Tensor]) -> Ragged:
    """A `Ragged` of parts that are known to fit."""
    ragged = object.__new__(Ragged)
    ragged.values = values
    ragged.levels = tuple(levels)
    return ragged


def _as_levels(given: Any, name: str) -> tuple[Tensor, ...]:
    """One sequence of integers, or a list of them, as a tuple of levels."""
    first = given[0] if isinstance(given, list | tuple) and given else None
    is_nested = isinstance(first, list | tuple | range) or bool(getattr(first, "ndim", 0))
    levels = given if is_nested else [given]
    return tuple(as_integers(level, name) for level in levels)


def _longest(lengths: Tensor) -> int:
    return int(lengths.max()) if len(lengths) else 0


def _length_mask(lengths: Tensor, width: int) -> Tensor:
    """For each length, a row of `width` booleans that are true up to it."""
    return torch.arange(width, device=lengths.device) < lengths[:, None]
