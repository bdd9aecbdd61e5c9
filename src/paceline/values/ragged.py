"""`Ragged`: sequences of different lengths, without padding."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from paceline.values.arguments import as_integers, require_dense


class Ragged:
    """Sequences laid end to end: sequence `i` is `values[offsets[i]:offsets[i + 1]]`.

    `offsets` runs from 0 to `len(values)`. For sequences of sequences, give a list of such offsets,
    outermost first, each counting the sequences of the next. Tensors are kept, not copied.
    """

    __slots__ = ("levels", "values")

    def __init__(self, values: Tensor, offsets: Any) -> None:
        self.values = require_dense(values, "values")
        self.levels = _as_levels(offsets, "offsets")
        count, counted = len(values), "rows of values"
        for level in reversed(self.levels):
            if not len(level) or level[0] != 0 or level[-1] != count:
                found = f"from {int(level[0])} to {int(level[-1])}" if len(level) else "be empty"
                raise ValueError(f"offsets must run from 0 to the {count} {counted}, not {found}.")
            if (level[1:] < level[:-1]).any():
                raise ValueError("offsets must not decrease: no length can be negative.")
            count, counted = len(level) - 1, "sequences of the next level"

    @classmethod
    def from_lengths(cls, values: Tensor, lengths: Any) -> "Ragged":
        """From each sequence's length, or from a list of such levels, outermost first."""
        levels = _as_levels(lengths, "lengths")
        return cls(values, [torch.cat([level.new_zeros(1), level.cumsum(0)]) for level in levels])

    @classmethod
    def from_padded(cls, padded: Tensor, lengths: Any) -> "Ragged":
        """The inverse of `to_padded`: `padded[i, :lengths[i]]` for each i, level by level."""
        values, levels = require_dense(padded, "padded"), _as_levels(lengths, "lengths")
        for level in levels:
            if values.dim() < 2 or len(level) != len(values) or (level > values.shape[1]).any():
                raise ValueError(
                    f"{len(level)} lengths of up to {_longest(level)} do not fit padded sequences of shape "
                    f"{tuple(values.shape)}."
                )
            values = values[_filled(level.to(values.device), values.shape[1])]
        return cls.from_lengths(values, levels)

    @classmethod
    def from_nested(cls, nested: Tensor) -> "Ragged":
        """From a nested tensor whose members differ only in their first dimension."""
        if not isinstance(nested, Tensor) or not nested.is_nested:
            raise TypeError("from_nested takes a tensor made by torch.nested.")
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
        """A dense tensor with a dimension for each level, as long as that level's longest sequence."""
        values = self.values
        for level in reversed(self.levels):
            lengths = level.diff().to(values.device)
            filled = _filled(lengths, _longest(lengths))
            values = values.new_full(filled.shape + values.shape[1:], padding).index_put_((filled,), values)
        return values

    def to_nested(self) -> Tensor:
        """A jagged nested tensor over the same values."""
        if len(self.levels) > 1:
            raise ValueError(f"A nested tensor has one level, not {len(self.levels)}. Use to_padded().")
        offsets, longest = self.offsets.to(self.values.device), _longest(self.lengths)
        return torch.nested.nested_tensor_from_jagged(self.values, offsets, max_seqlen=longest)

    def to(self, *args: Any, **kwargs: Any) -> "Ragged":
        """With `values.to(...)`, and the offsets on their device."""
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
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"Index {index} is outside the {len(self)} sequences.")
        values, levels = self._span(index % len(self), index % len(self) + 1)
        return _unchecked(values, levels[1:]) if levels[1:] else values

    def _span(self, start: int, stop: int) -> tuple[Tensor, list[Tensor]]:
        levels = []
        for level in self.levels:
            bounds = level[start : stop + 1]
            start, stop = int(level[start]), int(level[stop])
            levels.append(bounds - start)
        return self.values[start:stop], levels

    def _gather(self, chosen: Tensor) -> "Ragged":
        levels = []
        for level in self.levels:
            levels.append(lengths := level.diff()[chosen])
            shifts = (level[chosen] - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
            chosen = shifts + torch.arange(len(shifts), device=shifts.device)
        return Ragged.from_lengths(self.values[chosen.to(self.values.device)], levels)

    def __repr__(self) -> str:
        offsets = list(self.levels) if len(self.levels) > 1 else self.offsets
        return f"Ragged(values={self.values!r}, offsets={offsets!r})"


def _unchecked(values: Tensor, levels: list[Tensor]) -> Ragged:
    ragged = object.__new__(Ragged)
    ragged.values, ragged.levels = values, tuple(levels)
    return ragged


def _as_levels(given: Any, name: str) -> tuple[Tensor, ...]:
    first = given[0] if isinstance(given, list | tuple) and given else None
    several = isinstance(first, list | tuple | range) or bool(getattr(first, "ndim", 0))
    return tuple(as_integers(level, name) for level in (given if several else [given]))


def _longest(lengths: Tensor) -> int:
    return int(lengths.max()) if len(lengths) else 0


def _filled(lengths: Tensor, width: int) -> Tensor:
    return torch.arange(width, device=lengths.device) < lengths[:, None]
