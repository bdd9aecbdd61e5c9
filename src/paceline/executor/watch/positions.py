"""Finds samples that have a role by position, which in a share is not the one they have in the joint batch.

A *part* is a view of some of the samples, such as `x[:4]` or `x[i]`. A *use* is an instruction of the program
that computes with a part. Parts are harmless if each use sees all the samples in the end, as in a loop over
micro-batches.
"""

import ast
import functools
import linecache
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor

from paceline.executor.watch.mixing import Mixing, Reason, Site
from paceline.util import callsite, syntax

_FIRST, _LAST = -1, -2
_MAX_LITERAL = 64  # Indices.


class Part(NamedTuple):
    """Some of the samples, chosen by position."""

    chosen: frozenset[int]
    among: frozenset[int]
    may_be_loop: bool  # It is one sample, by an index that a loop may have given. A loop may skip samples.


def whole(samples: frozenset[int]) -> Part:
    """A part that happens to be everything, sorted or not."""
    return Part(samples | {_FIRST, _LAST}, frozenset(), may_be_loop=False)


def part_of_sorted(taken: range, size: int) -> Part:
    """A part of sorted rows. A sample's entries may lie anywhere, so the two ends stand for the samples."""
    ends = {_FIRST: 0, _LAST: size - 1}
    chosen = frozenset(end for end, position in ends.items() if position in taken)
    return Part(chosen, frozenset(ends), may_be_loop=False)


@dataclass(eq=False)
class _Use:
    """The samples that one instruction has computed with, and those that it could have."""

    site: Site
    seen: set[int] = field(default_factory=set)
    among: set[int] = field(default_factory=set)
    may_be_loop: bool = False


class PartUses:
    """The uses of parts in one step."""

    def __init__(self) -> None:
        self._uses: dict[object, _Use] = {}
        self._chosen_alone: set[int] = set()
        self._literal: set[frozenset[int]] = set()

    def choose(self, chosen: frozenset[int], among: frozenset[int], index: int | None) -> Part:
        """Record that the program takes a part: with `index`, as `x[index]` or `x[index : index + 1]`."""
        if index is not None:
            self._chosen_alone |= chosen
            if _line_has_literal(index):
                self._literal.add(chosen)
        return Part(chosen, among, may_be_loop=index is not None)

    def use(self, part: Part, operator: str, operand: int) -> object:
        """Record that the running operator computes with a part, and return that use."""
        frame = next(callsite.program_frames(), None)
        key = (frame.f_code, frame.f_lasti, operator, operand) if frame else None
        if key not in self._uses:
            self._uses[key] = _Use(Site.here(operator))
        use = self._uses[key]
        use.seen |= part.chosen
        use.among |= part.among
        use.may_be_loop |= part.may_be_loop
        return use

    def find_role(self, uses: Iterable[object]) -> Mixing | None:
        """The first of these uses that has left out samples for their position."""
        wanted = set(uses)
        for use in self._uses.values():
            if use not in wanted or use.seen >= use.among:
                continue
            is_literal = frozenset(use.seen) in self._literal and self._are_all_literal()
            if is_literal or not use.may_be_loop:
                return Mixing(Reason.POSITION, use.site)
        return None

    def _are_all_literal(self) -> bool:
        """If not, a loop went over the samples, and the literal on its line indexes something else."""
        return self._chosen_alone <= frozenset().union(*self._literal)


class Subscript(NamedTuple):
    """One part of the key in `tensor[key]`."""

    place: int  # In the key.
    dim: int
    value: Any


def subscripts(key: Any, ndim: int) -> Iterator[Subscript]:
    """The parts of a key that each index one dimension. They end at a mask of several."""
    parts = key if isinstance(key, tuple) else (key,)
    dim = 0
    for place, part in enumerate(parts):
        if part is Ellipsis:
            dim = ndim - sum(each is not None for each in parts[place + 1 :])
        elif isinstance(part, bool) or (getattr(part, "ndim", 0) > 1 and "bool" in str(part.dtype)):
            return
        elif part is not None:
            yield Subscript(place, dim, part)
            dim += 1


def is_literal_part(subscript: Subscript, share: int, joint: int) -> bool:
    """Whether a running subscript of the sample axis is a literal that takes only some of the joint batch.

    It is asked of those that operators do not show to be parts: lists, and what takes all of a share.
    """
    value = subscript.value
    if isinstance(value, Tensor) and value.dim() == 1 and len(value) <= _MAX_LITERAL:
        value = value.tolist()
    if isinstance(value, slice):
        is_whole = type(value.stop) is int and share <= value.stop < joint and not value.start
        return is_whole and _source_of(subscript)[0] in (f":{value.stop}", f"0:{value.stop}")
    if isinstance(value, list) and 0 < len(value) < joint and all(type(each) is int for each in value):
        text, file = _source_of(subscript)
        literal = rf"[\w.(]*\[{','.join(map(str, value))},?\]"
        assignment = rf"(?m)^{re.escape(text)}={literal}"
        return bool(re.match(literal, text) or (text and re.search(assignment, file)))
    return type(value) is int and share == 1 < joint and _source_of(subscript)[0] == str(value)


def _source_of(subscript: Subscript) -> tuple[str, str]:
    """The source of a running subscript and of its file, without spaces. They are empty if unknown."""
    frame = next(callsite.program_frames(), None)
    parts, file = _key_at(frame.f_code, frame.f_lasti) if frame else ([], "")
    return (parts[subscript.place], file) if subscript.place < len(parts) else ("", "")


@functools.lru_cache(maxsize=256)
def _key_at(code: CodeType, offset: int) -> tuple[list[str], str]:
    node = syntax.nodes_at(code, offset)[-1]
    if not isinstance(node, ast.Subscript):
        return [], ""
    parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    file = "".join(linecache.getlines(code.co_filename))
    return [ast.unparse(part).replace(" ", "") for part in parts], file.replace(" ", "")


def _line_has_literal(index: int) -> bool:
    frame = next(callsite.program_frames(), None)
    text = linecache.getline(frame.f_code.co_filename, frame.f_lineno) if frame else ""
    return bool(
        re.search(rf"[\w)\]]\[((:|\.\.\.), *)*({index}|{index or ''}:{index + 1 or ''}) *[\],]", text)
    )
