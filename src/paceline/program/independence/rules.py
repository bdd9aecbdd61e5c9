"""Where each operator leaves the rows of a batch, if it keeps them apart."""

import enum
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from paceline.program.ir import operators
from paceline.program.ir.nodes import ProgramStep, ValueType
from paceline.program.ir.sizes import BATCH, UNKNOWN, Expression, evaluate, symbols_in
from paceline.program.ir.trees import ValueRef, referenced_names
from paceline.util import operator_groups
from paceline.util.operator_groups import base_name, is_in_group, name_set


class RowsMayMix(Exception):
    """The rows of a batch are not known to stay independent.

    Args:
        reason: What a step does to them, as a predicate: "works across the rows".
        needs_eval: Whether a capture in eval mode might not have the problem.
    """

    def __init__(self, reason: str, needs_eval: bool = False) -> None:
        super().__init__(reason)
        self.needs_eval = needs_eval


@dataclass(frozen=True)
class RowLayout:
    """Where the rows of the batch lie in a tensor.

    Attributes:
        dim: The dimension that holds them. It may be several flattened into one: (outer, batch, inner).
        outer: The size of that outer part. With 1, each row's entries lie together.
        position_scale: If not 0, the tensor holds this many times each row's position, as `arange` gives.
            That differs between a batch and a share of it, so it may only serve to find the same row again.
    """

    dim: int
    outer: int = 1
    position_scale: int = 0


class BatchScalar(enum.Enum):
    """How a value that has no rows can still depend on the batch."""

    SIZE = "a number that depends on the size of the batch"


# How a value depends on the batch: None if it does not, and a list for the members of a sequence.
Dependence = RowLayout | BatchScalar | list["Dependence"] | None

# Arguments in which the size of the batch only gives the result its shape.
_SHAPE_ARGUMENTS = ("size", "shape", "sizes", "repeats")
_EXTENT_ARGUMENTS = {"slice": "end", "narrow": "length"}

_KEEPS_POSITIONS = (
    operator_groups.RESHAPES | operator_groups.REARRANGEMENTS | name_set("slice to clone contiguous")
)
# These could mix rows only by dropping their dimension or by doubling it, which shapes show.
_DECIDED_BY_SHAPE = operator_groups.REARRANGEMENTS | name_set("""
    bilinear broadcast_tensors cdist cosine_similarity outer pairwise_distance stack
""")
_BROADCASTS = name_set("broadcast_to expand repeat")
_GATHERS = name_set("gather index_select take_along_dim")

_NO_RULE = "is not known to keep rows apart"
_ACROSS_ROWS = "works across the rows"
_USES_POSITIONS = "computes with the positions of rows"


def batch_dim(value_type: ValueType) -> int | None:
    """The dimension whose size is the batch's, or a multiple of it. None if no size depends on the batch."""
    dims = [dim for dim, size in enumerate(value_type.shape) if BATCH in symbols_in(size)]
    if not dims:
        return None
    if len(dims) > 1:
        raise RowsMayMix("pairs every row with every other")
    (dim,) = dims
    if not _is_multiple_of_batch(value_type.shape[dim]):
        raise RowsMayMix("adds or drops rows")
    return dim


def dependence_of(
    step: ProgramStep, dependences: Mapping[str, Dependence], value_types: Mapping[str, list[ValueType]]
) -> Dependence:
    """How the value of a step, which is not control flow, depends on the batch, given how its operands do.

    Raises:
        RowsMayMix: The step is not known to keep the rows apart.
    """
    dependent = {name: dependences[name] for name in step.operands() if dependences[name] is not None}
    name = base_name(step.op)
    if not dependent:
        if not name and operators.is_operator(step.op):  # A custom operator may do anything.
            raise RowsMayMix(_NO_RULE)
        return None
    first_dependence = next(iter(dependent.values()))
    if step.op == "python.getitem" and isinstance(first_dependence, list):
        return first_dependence[step.args[1]]
    takes_only_sizes = all(each is BatchScalar.SIZE for each in dependent.values())
    if takes_only_sizes and (step.op in operators.PYTHON or not step.types):
        return BatchScalar.SIZE
    if not name:
        raise RowsMayMix(_NO_RULE)

    rules = _OperatorRules(step, dependent, value_types)
    if name == "sym_numel":
        return BatchScalar.SIZE
    if name == "sym_size":
        return BatchScalar.SIZE if rules.reads_batch_size() else None
    if not step.types:
        raise RowsMayMix(_NO_RULE)
    if name == "embedding_bag":  # Its other three results are for its backward pass.
        return [rules.layout_of(step.types[0]), BatchScalar.SIZE, BatchScalar.SIZE, BatchScalar.SIZE]
    layouts: list[Dependence] = [rules.layout_of(result) for result in step.types]
    return layouts if operators.schema(step.op).returns_sequence else layouts[0]


class _OperatorRules:
    """The rules, applied to one step of an ATen operator with an operand that depends on the batch."""

    def __init__(
        self, step: ProgramStep, dependent: dict[str, Dependence], value_types: Mapping[str, list[ValueType]]
    ) -> None:
        self._op = step.op
        self._name = base_name(step.op)
        self._arguments = operators.named_arguments(step)
        self._input: Any = step.args[0] if step.args else None
        self._value_types = value_types
        self._batch_sizes = {name for name, each in dependent.items() if each is BatchScalar.SIZE}
        self._layouts = {
            ValueRef(name): each for name, each in dependent.items() if isinstance(each, RowLayout)
        }

    def reads_batch_size(self) -> bool:
        """For `sym_size`: whether the dimension that it measures may depend on the batch."""
        return not self._has_rows(self._input) or not self._avoids_rows(self._arguments["dim"])

    def layout_of(self, result: ValueType) -> RowLayout | None:
        """Where the rows lie in one of the step's results, or None if that does not depend on the batch."""
        name = self._name
        if any(UNKNOWN in symbols_in(size) for size in result.shape):
            raise RowsMayMix("gives a shape that depends on the data")
        dim = batch_dim(result)
        if dim is None:
            if self._takes_only_dtype_from_batch():
                return None
            raise RowsMayMix("makes one value of all the rows, or picks some")
        if name == "arange":
            return self._arange_layout(result)
        self._check_uses_of_batch_size()
        if name == "index":
            return self._index_layout(dim)
        if name == "embedding_bag":
            return self._embedding_bag_layout(result)
        if any(layout.position_scale for layout in self._layouts.values()) and name not in _KEEPS_POSITIONS:
            raise RowsMayMix(_USES_POSITIONS)
        if name in operator_groups.RESHAPES:
            return self._reshape_layout(result, dim)
        if name in operator_groups.FACTORIES:
            return RowLayout(dim)
        lengths = [self._shape(operand)[layout.dim] for operand, layout in self._layouts.items()]
        is_aligned = all(length == result.shape[dim] for length in lengths)
        if not (is_aligned and (lengths or name in _BROADCASTS) and self._keeps_rows_apart(result, dim)):
            raise RowsMayMix(_ACROSS_ROWS)
        position_scale = self._layouts[self._input].position_scale if self._has_rows(self._input) else 0
        return RowLayout(dim, self._common_outer(), position_scale)

    def _takes_only_dtype_from_batch(self) -> bool:
        """As `x.new_zeros(3)` and `constant.type_as(x)` do."""
        if self._batch_sizes:
            return False
        if self._name == "type_as":
            return not self._has_rows(self._input)
        return self._name in operator_groups.FACTORIES

    def _check_uses_of_batch_size(self) -> None:
        for key, value in self._arguments.items():
            gives_shape = key in _SHAPE_ARGUMENTS or key == _EXTENT_ARGUMENTS.get(self._name)
            if not gives_shape and not self._batch_sizes.isdisjoint(referenced_names(value)):
                raise RowsMayMix("computes with the size of the batch")

    def _keeps_rows_apart(self, result: ValueType, dim: int) -> bool:
        """For a result that has as many rows, along `dim`, as each operand that has any."""
        name = self._name
        arguments = self._arguments
        if (
            name in _DECIDED_BY_SHAPE
            or name in operator_groups.DROPOUTS
            or is_in_group(self._op, operator_groups.POINTWISE)
        ):
            return True
        if name in ("slice", "narrow"):
            takes_all = self._shape(self._input) == result.shape and not arguments["start"]
            return self._has_rows(self._input) and (self._avoids_rows(arguments["dim"]) or takes_all)
        if name in ("scatter", "scatter_add"):
            return self._layouts.keys() >= _refs_in(arguments) and self._avoids_rows(arguments["dim"])
        if name in operator_groups.ALONG_DIMENSIONS or self._op == "aten.repeat_interleave.self_int":
            return self._avoids_rows(arguments.get("dim", arguments.get("dims")))
        if name in _GATHERS:
            return self._gather_keeps_rows_apart(result, dim)
        if name == "repeat":
            return not self._layouts or arguments["repeats"][dim] == 1
        if name == "einsum":
            return self._einsum_keeps_rows_apart()
        if name in operator_groups.MATRIX_PRODUCTS:
            left = arguments.get("mat1") or arguments.get("batch1") or self._input
            return not self._has_rows(left) or self._has_rows_before(left, trailing_dims=1)
        if name == "scaled_dot_product_attention":
            return all(self._has_rows_before(operand, trailing_dims=2) for operand in self._layouts)
        if name == "embedding":
            return not self._has_rows(self._input)  # That is the weight.
        if name in operator_groups.RECURRENT and "batch_first" in arguments:
            return self._recurrent_keeps_rows_apart()
        if name in operator_groups.RECURRENT_CELLS:
            only_in_activations = self._layouts.keys() <= _refs_in([self._input, arguments["hx"]])
            return only_in_activations and self._has_rows_before(self._input, trailing_dims=1)
        return self._layer_keeps_rows_apart()

    def _gather_keeps_rows_apart(self, result: ValueType, dim: int) -> bool:
        gathered_dim = self._arguments["dim"]
        if self._has_rows(self._input):
            is_aligned = self._name != "gather" or self._has_rows(self._arguments["index"])
            return is_aligned and self._avoids_rows(gathered_dim)
        return self._name == "index_select" or gathered_dim in (dim, dim - len(result.shape))

    def _einsum_keeps_rows_apart(self) -> bool:
        """Rows may lie along a letter that the result keeps, or in its ellipsis."""
        operands = self._arguments["tensors"]
        ndims = [len(self._shape(operand)) for operand in operands]
        terms, result = operator_groups.einsum_letters(self._arguments["equation"], ndims)
        return all(
            term[self._layouts[operand].dim] in result
            for term, operand in zip(terms, operands, strict=True)
            if self._has_rows(operand)
        )

    def _recurrent_keeps_rows_apart(self) -> bool:
        """The rows must lie along the layer's own batch dimension, in its input and its hidden state."""
        batch_dims = {self._input: 0 if self._arguments["batch_first"] else 1}
        batch_dims |= dict.fromkeys(_refs_in(self._arguments["hx"]), 1)
        is_batched = len(self._shape(self._input)) == 3
        return is_batched and all(
            batch_dims.get(each) == layout.dim for each, layout in self._layouts.items()
        )

    def _layer_keeps_rows_apart(self) -> bool:
        """For convolutions, pooling, norms and padding, which work on their input's trailing dimensions."""
        if "normalized_shape" in self._arguments:
            trailing_dims = len(self._arguments["normalized_shape"])
        elif self._name in operator_groups.NORMS:
            trailing_dims = len(self._shape(self._input)) - 1
        elif self._name in ("pad", "constant_pad_nd"):
            trailing_dims = len(self._arguments["pad"]) // 2
        elif self._name in operator_groups.LAYERS:
            trailing_dims = operator_groups.LAYERS[self._name]
        else:
            raise RowsMayMix(_NO_RULE)
        if self._arguments.get("training"):
            raise RowsMayMix("takes statistics of the batch", needs_eval=True)
        return self._layouts.keys() == {self._input} and self._has_rows_before(self._input, trailing_dims)

    def _arange_layout(self, result: ValueType) -> RowLayout:
        start = self._arguments.get("start", 0)
        stride = self._arguments.get("step", 1)
        if start != 0 or type(stride) is not int or stride < 1 or result.shape != [BATCH]:
            raise RowsMayMix(_USES_POSITIONS)
        return RowLayout(dim=0, position_scale=stride)

    def _reshape_layout(self, result: ValueType, dim: int) -> RowLayout:
        """Whatever the shape, the same number of elements lies before the batch in row-major order."""
        if not self._has_rows(self._input):
            raise RowsMayMix(_ACROSS_ROWS)
        layout = self._layouts[self._input]
        old_shape = _sample_shape(self._shape(self._input))
        new_shape = _sample_shape(result.shape)
        before_batch = math.prod(old_shape[: layout.dim]) * layout.outer
        outer, remainder = divmod(before_batch, math.prod(new_shape[:dim]) or 1)
        if remainder or not outer or new_shape[dim] % outer:
            raise RowsMayMix("cuts through the rows")
        return replace(layout, dim=dim, outer=outer)

    def _index_layout(self, dim: int) -> RowLayout:
        """Along the rows, the only allowed index is each row's own: `x[torch.arange(len(x)), ...]`."""
        indices = dict(enumerate(self._arguments["indices"]))
        if any(index and self._type(index).dtype in ("bool", "uint8") for index in indices.values()):
            raise RowsMayMix(_NO_RULE)
        if self._has_rows(self._input):
            row_dim = self._layouts[self._input].dim
            row_index = indices.pop(row_dim, None)
            if row_index is not None:
                is_own_row = self._has_rows(row_index) and self._layouts[row_index].position_scale == 1
                if not is_own_row or self._shape(self._input)[row_dim] != BATCH:
                    raise RowsMayMix("looks up other rows")
        for operand in (self._input, *indices.values()):
            if self._has_rows(operand) and self._layouts[operand].position_scale:
                raise RowsMayMix(_USES_POSITIONS)
        return RowLayout(dim, self._common_outer())

    def _embedding_bag_layout(self, result: ValueType) -> RowLayout:
        """Only as `nn.EmbeddingBag` passes a matrix: flattened, with an offset for each row."""
        indices = self._arguments["indices"]
        offsets = self._arguments["offsets"]
        if self._has_rows(self._input) or not (self._has_rows(indices) and self._has_rows(offsets)):
            raise RowsMayMix(_NO_RULE)
        width = self._layouts[offsets].position_scale
        flattened_size = BATCH if width == 1 else ["Mul", width, BATCH]
        if self._layouts[indices].position_scale or self._shape(indices) != [flattened_size]:
            raise RowsMayMix("has bags that are not known to be rows")
        if self._common_outer() != 1 or result.shape[0] != BATCH:
            raise RowsMayMix(_ACROSS_ROWS)
        return RowLayout(dim=0)

    def _avoids_rows(self, dims: Any) -> bool:
        """Whether an argument names one or more dimensions, none of which holds an operand's rows."""
        if dims is None:
            return False
        if not isinstance(dims, list | tuple):
            dims = [dims]
        return bool(dims) and all(
            type(dim) is int and dim % len(self._shape(operand)) != layout.dim
            for operand, layout in self._layouts.items()
            for dim in dims
        )

    def _common_outer(self) -> int:
        outers = {layout.outer for layout in self._layouts.values()} or {1}
        if len(outers) > 1:
            raise RowsMayMix("joins tensors whose rows lie in different orders")
        return outers.pop()

    def _has_rows(self, argument: Any) -> bool:
        return isinstance(argument, ValueRef) and argument in self._layouts

    def _has_rows_before(self, operand: ValueRef, trailing_dims: int) -> bool:
        if not self._has_rows(operand):
            return False
        return self._layouts[operand].dim < len(self._shape(operand)) - trailing_dims

    def _type(self, operand: ValueRef) -> ValueType:
        return self._value_types[operand.name][0]

    def _shape(self, operand: ValueRef) -> list[Expression]:
        return self._type(operand).shape


def _refs_in(tree: Any) -> set[ValueRef]:
    return set(map(ValueRef, referenced_names(tree)))


def _is_multiple_of_batch(size: Expression) -> bool:
    match size:
        case ["Mul", *factors]:
            return BATCH in factors and symbols_in(size).count(BATCH) == 1
    return size == BATCH


def _sample_shape(shape: list[Expression]) -> list[int]:
    """The shape for a batch of one, with a large number of its own for each other free size."""
    names = {name for size in shape for name in symbols_in(size)}
    sizes = {name: 1 if name == BATCH else 1_000_003 + 2 * zlib.crc32(name.encode()) for name in names}
    return [evaluate(size, sizes) for size in shape]
