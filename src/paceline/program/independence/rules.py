"""Where each operation leaves the rows of a batch, if it keeps them apart."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from paceline.program.ir import operators
from paceline.program.ir.nodes import Form, Ref, Step, names_in
from paceline.program.ir.operators import family, is_among, words
from paceline.program.ir.sizes import BATCH, UNKNOWN, evaluated, mentioned


class Mixes(Exception):
    def __init__(self, reason: str, needs_eval: bool = False) -> None:
        super().__init__(reason)
        self.needs_eval = needs_eval


@dataclass(frozen=True)
class Rows:
    """Dimension `dim` is a flattened (outer, batch, inner).

    With a `numbering`, the value is that many times its row's position, which differs between a batch and its
    part: it may only be used to find the same row again.
    """

    dim: int
    outer: int = 1
    numbering: int = 0


BATCH_SIZE = "a number that depends on the size of the batch"
Kind = Any  # None for what no batch changes; `Rows`; `BATCH_SIZE`; or a list, for a sequence's members.

_SIZES = ("size", "shape", "sizes", "repeats")
_KEEPS_NUMBERING = operators.RESHAPES | operators.REARRANGEMENTS | words("slice to clone contiguous")
# These could mix rows only by dropping their dimension or by doubling it, which shapes show.
_ONLY_SHAPED = operators.REARRANGEMENTS | words("""
    bilinear broadcast_tensors cdist cosine_similarity outer pairwise_distance stack
""")
_SPREADS = words("broadcast_to expand repeat")
_LOOK_UPS = words("gather index_select take_along_dim")
_UNKNOWN_RULE = "is not known to keep rows apart"
_ACROSS = "works across the rows"


def batch_dim(form: Form) -> int | None:
    dims = [dim for dim, size in enumerate(form.shape) if BATCH in mentioned(size)]
    if len(dims) > 1:
        raise Mixes("pairs every row with every other")
    for size in (form.shape[dim] for dim in dims):
        if size != BATCH and not (size[0] == "Mul" and BATCH in size and mentioned(size).count(BATCH) == 1):
            raise Mixes("adds or drops rows")
    return dims[0] if dims else None


def kind_of(step: Step, kinds: Mapping[str, Kind], forms: Mapping[str, list[Form]]) -> Kind:
    found = {name: kinds[name] for name in step.operands() if kinds[name] is not None}
    name = family(step.op)
    if not found:
        if not name and operators.is_operator(step.op):
            raise Mixes(_UNKNOWN_RULE)
        return None
    if step.op == "python.getitem" and isinstance(members := next(iter(found.values())), list):
        return members[step.args[1]]
    if all(kind is BATCH_SIZE for kind in found.values()) and (step.op in operators.PYTHON or not step.forms):
        return BATCH_SIZE
    if not name:
        raise Mixes(_UNKNOWN_RULE)
    if name in ("sym_size", "sym_numel"):
        (kind,) = found.values()
        rank = len(forms[step.args[0].name][0].shape)
        return BATCH_SIZE if name == "sym_numel" or step.args[1] % rank == kind.dim else None
    rule = _Rule(step, found, forms)
    outcomes = [rule.apply(form) for form in (step.forms[:1] if name == "embedding_bag" else step.forms)]
    returns = operators.overload(step.op)._schema.returns
    if not outcomes:
        raise Mixes(_UNKNOWN_RULE)
    if name == "embedding_bag":
        return [*outcomes, BATCH_SIZE, BATCH_SIZE, BATCH_SIZE]  # The rest is for its backward pass.
    return outcomes if len(returns) > 1 or isinstance(returns[0].type, torch.ListType) else outcomes[0]


class _Rule:
    """One step that has an operand which depends on the batch."""

    def __init__(self, step: Step, found: dict[str, Kind], forms: Mapping[str, list[Form]]) -> None:
        self._op, self._name, self._given = step.op, family(step.op), operators.arguments(step)
        self._found, self._forms = found, forms
        self._rows = {name: kind for name, kind in found.items() if isinstance(kind, Rows)}
        self._first: Any = step.args[0] if step.args else None

    def apply(self, form: Form) -> Rows | None:
        name, given = self._name, self._given
        if any(UNKNOWN in mentioned(size) for size in form.shape):
            raise Mixes("gives a shape that depends on the data")
        if (dim := batch_dim(form)) is None:
            takes_only_dtype = name in operators.FACTORIES or (
                name == "type_as" and not self._has_rows(self._first)
            )
            if takes_only_dtype and BATCH_SIZE not in self._found.values():
                return None
            raise Mixes("makes one value of all the rows, or picks some")
        if name == "arange":
            return self._arange(form)
        for key, value in given.items():
            is_size = key in _SIZES or (name, key) in [("slice", "end"), ("narrow", "length")]
            if not is_size and any(self._found.get(each) is BATCH_SIZE for each in names_in(value)):
                raise Mixes("computes with the size of the batch")
        if name == "index":
            return self._index(dim)
        if name == "embedding_bag":
            return self._bags(form)
        numbering = self._kind(self._first).numbering if self._has_rows(self._first) else 0
        if any(rows.numbering for rows in self._rows.values()) and name not in _KEEPS_NUMBERING:
            raise Mixes("computes with the positions of rows")
        if name in operators.RESHAPES:
            return self._reshape(form, dim)
        if name in operators.FACTORIES:
            return Rows(dim)
        lengths = [self._forms[each][0].shape[rows.dim] for each, rows in self._rows.items()]
        is_aligned = all(length == form.shape[dim] for length in lengths)
        if not (is_aligned and (lengths or name in _SPREADS) and self._keeps_apart(form, dim)):
            raise Mixes(_ACROSS)
        return Rows(dim, self._outer(), numbering)

    def _keeps_apart(self, form: Form, dim: int) -> bool:
        name, given, first = self._name, self._given, self._first
        if name in _ONLY_SHAPED or name in operators.DROPOUTS or is_among(self._op, operators.POINTWISE):
            return True
        if name in ("slice", "narrow"):  # It may take all the rows.
            old = self._forms[first.name][0].shape
            return self._has_rows(first) and (
                self._misses(given["dim"]) or (old == form.shape and not given["start"])
            )
        if name in ("scatter", "scatter_add"):
            return self._rows.keys() >= set(names_in(given)) and self._misses(given["dim"])
        if name in operators.ALONG_DIMENSIONS or self._op == "aten.repeat_interleave.self_int":
            return self._misses(given.get("dim", given.get("dims")))
        if name in _LOOK_UPS:
            if self._has_rows(first):
                is_aligned = name != "gather" or self._has_rows(given["index"])
                return is_aligned and self._misses(given["dim"])
            return name == "index_select" or given["dim"] in (dim, dim - len(form.shape))
        if name == "repeat":
            return not self._rows or given["repeats"][dim] == 1
        if name == "einsum":
            return self._einsum()
        if name in operators.PRODUCTS:
            left = given.get("mat1") or given.get("batch1") or first
            return not self._has_rows(left) or self._is_before(left, 1)
        if name == "scaled_dot_product_attention":
            return all(self._is_before(Ref(each), 2) for each in self._rows)
        if name == "embedding":
            return not self._has_rows(first)
        if name in operators.RECURRENT and "batch_first" in given:
            places = {first.name: int(not given["batch_first"])} | dict.fromkeys(names_in(given["hx"]), 1)
            return len(self._shape(first)) == 3 and all(places.get(k) == v.dim for k, v in self._rows.items())
        if name in operators.CELLS:
            return self._rows.keys() <= set(names_in([first, given["hx"]])) and self._is_before(first, 1)
        if (trailing := self._trailing()) is None:
            raise Mixes(_UNKNOWN_RULE)
        if given.get("training"):
            raise Mixes("takes statistics of the batch", needs_eval=True)
        return self._rows.keys() == {first.name} and self._is_before(first, trailing)

    def _trailing(self) -> int | None:
        if "normalized_shape" in self._given:
            return len(self._given["normalized_shape"])
        if self._name in operators.NORMS:
            return len(self._shape(self._first)) - 1
        if self._name in ("pad", "constant_pad_nd"):
            return len(self._given["pad"]) // 2
        return operators.LAYERS.get(self._name)

    def _arange(self, form: Form) -> Rows:
        stride = self._given.get("step", 1)
        if self._given.get("start", 0) != 0 or type(stride) is not int or stride < 1 or form.shape != [BATCH]:
            raise Mixes("computes with the positions of rows")
        return Rows(0, numbering=stride)

    def _reshape(self, form: Form, dim: int) -> Rows:
        """Whatever the shape, the same number of elements lies before the batch in row-major order."""
        if not self._has_rows(self._first):
            raise Mixes(_ACROSS)
        rows, old, new = self._kind(self._first), self._shape(self._first), _numbers(form)
        outer, left = divmod(math.prod(old[: rows.dim]) * rows.outer, math.prod(new[:dim]) or 1)
        if left or not outer or new[dim] % outer:
            raise Mixes("cuts through the rows")
        return replace(rows, dim=dim, outer=outer)

    def _index(self, dim: int) -> Rows:
        indices = dict(enumerate(self._given["indices"]))
        if any(each and self._forms[each.name][0].dtype in ("bool", "uint8") for each in indices.values()):
            raise Mixes(_UNKNOWN_RULE)
        if self._has_rows(self._first):
            rows = self._kind(self._first)
            if (finder := indices.pop(rows.dim, None)) is not None:
                is_own = self._has_rows(finder) and self._kind(finder).numbering == 1
                if not is_own or self._forms[self._first.name][0].shape[rows.dim] != BATCH:
                    raise Mixes("looks up other rows")
        others = [each for each in (self._first, *indices.values()) if self._has_rows(each)]
        if any(self._kind(each).numbering for each in others):
            raise Mixes("computes with the positions of rows")
        return Rows(dim, self._outer())

    def _bags(self, form: Form) -> Rows:
        """As `nn.EmbeddingBag` passes a matrix: flat, with an offset for each row."""
        indices, offsets = self._given["indices"], self._given["offsets"]
        if self._has_rows(self._first) or not (self._has_rows(indices) and self._has_rows(offsets)):
            raise Mixes(_UNKNOWN_RULE)
        width = self._kind(offsets).numbering
        sizes = self._forms[indices.name][0].shape
        if self._kind(indices).numbering or sizes != [BATCH if width == 1 else ["Mul", width, BATCH]]:
            raise Mixes("has bags that are not known to be rows")
        if self._outer() != 1 or form.shape[0] != BATCH:
            raise Mixes(_ACROSS)
        return Rows(0)

    def _einsum(self) -> bool:
        """Rows may lie along a letter that the result keeps, or in its ellipsis."""
        terms, _, result = self._given["equation"].replace(" ", "").partition("->")
        for term, operand in zip(terms.split(","), self._given["tensors"], strict=True):
            if self._has_rows(operand):
                letters = term.replace("...", "." * (len(self._shape(operand)) - len(term) + 3))
                if letters[self._kind(operand).dim] not in result:
                    return False
        return True

    def _misses(self, dims: Any) -> bool:
        dims = dims if isinstance(dims, list | tuple) else [] if dims is None else [dims]
        return bool(dims) and all(
            type(dim) is int and dim % len(self._forms[name][0].shape) != rows.dim
            for name, rows in self._rows.items()
            for dim in dims
        )

    def _outer(self) -> int:
        if len(outers := {rows.outer for rows in self._rows.values()} or {1}) > 1:
            raise Mixes("joins tensors whose rows lie in different orders")
        return outers.pop()

    def _is_before(self, operand: Ref, trailing: int) -> bool:
        return self._has_rows(operand) and self._kind(operand).dim < len(self._shape(operand)) - trailing

    def _has_rows(self, operand: Any) -> bool:
        return isinstance(operand, Ref) and operand.name in self._rows

    def _kind(self, operand: Ref) -> Rows:
        return self._rows[operand.name]

    def _shape(self, operand: Ref) -> list[int]:
        return _numbers(self._forms[operand.name][0])


def _numbers(form: Form) -> list[int]:
    """The shape for one row, with a large number of its own for each other free size."""
    names = {name for size in form.shape for name in mentioned(size)}
    sizes = {name: 1 if name == BATCH else 1_000_003 + 2 * zlib.crc32(name.encode()) for name in names}
    return [evaluated(size, sizes) for size in form.shape]
