"""Turns the result of `torch.export` into a program's IR and weights."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeGuard

import torch
from torch import SymInt, Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from paceline._torch import export
from paceline._torch.operators import op_schemas
from paceline.program.ir import operators
from paceline.program.ir.nodes import NUMBER, Block, ProgramIR, ProgramStep, ValueType
from paceline.program.ir.sizes import BATCH, UNKNOWN, Expression, from_sympy, symbols_in
from paceline.program.ir.trees import AttributeDict, ValueRef
from paceline.program.ir.weights import ProgramWeight
from paceline.values.format import DTYPE_NAMES

_PYTHON_OP_NAMES: dict[object, str] = {function: name for name, function in operators.PYTHON.items()}
_WEIGHT_KINDS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_IMPLIED_BY_THE_SIGNATURE = "aten._assert_tensor_metadata.default"


def lower(exported: ExportedProgram, positional_names: list[str], training: bool) -> ProgramIR:
    """The IR of an exported module, whose positional arguments have these names.

    Raises:
        ValueError: The graph has something that a program cannot hold.
    """
    _check_signature(exported)
    sizes = _FreeSizes(_input_shapes(exported))
    block = _lower_graph(exported.graph_module, sizes)
    block.results = _lower_tree(export.unflatten_outputs(exported, block.results))

    leaves: list[Any] = []
    for node in _user_inputs(exported):
        value = node.meta.get("val")
        if isinstance(value, Tensor):
            leaves.append(ValueRef(node.name))
        else:  # Tracing has fixed it.
            leaves.append(value)
            del block.inputs[node.name]
    args, kwargs = export.unflatten_inputs(exported, leaves)

    specs = exported.graph_signature.input_specs
    return ProgramIR(
        block=block,
        arguments=_lower_tree(dict(zip(positional_names, args, strict=True)) | kwargs),
        weight_paths={spec.arg.name: str(spec.target) for spec in specs if spec.kind in _WEIGHT_KINDS},
        guards=sizes.guards(),
        module_outputs=_module_outputs(exported.graph),
        training=training,
    )


def weights_of(exported: ExportedProgram) -> dict[str, ProgramWeight]:
    """The module's own parameters and buffers, and the constant tensors that it uses, by path."""
    weights = {
        path: ProgramWeight(tensor, is_persistent=True) for path, tensor in exported.state_dict.items()
    }
    for path, value in exported.constants.items():
        if isinstance(value, Tensor):
            weights[path] = ProgramWeight(value, is_persistent=False)
    return weights


def has_free_batch(exported: ExportedProgram) -> bool:
    """Whether tracing left the first size of the first input free, or there is no such size."""
    shapes = _input_shapes(exported)
    return not shapes or _is_free(shapes[0][0])


def _check_signature(exported: ExportedProgram) -> None:
    signature = exported.graph_signature
    unsupported: list[Any] = [
        *(spec for spec in signature.input_specs if spec.kind not in (*_WEIGHT_KINDS, InputKind.USER_INPUT)),
        *(spec for spec in signature.output_specs if spec.kind is not OutputKind.USER_OUTPUT),
    ]
    if unsupported:
        first = unsupported[0]
        raise ValueError(f"A program cannot hold {first.arg.name}, which is a {first.kind.name.lower()}.")


def _user_inputs(exported: ExportedProgram) -> list[fx.Node]:
    nodes = exported.graph.find_nodes(op="placeholder")
    specs = exported.graph_signature.input_specs
    return [node for node, spec in zip(nodes, specs, strict=True) if spec.kind is InputKind.USER_INPUT]


def _input_shapes(exported: ExportedProgram) -> list[torch.Size]:
    values = (node.meta.get("val") for node in _user_inputs(exported))
    return [value.shape for value in values if isinstance(value, Tensor) and value.dim()]


def _is_free(size: object) -> TypeGuard[SymInt]:
    return isinstance(size, SymInt) and not export.expression_of(size).is_number


class _FreeSizes:
    """Names the free sizes of the inputs, and converts what is expressed in them.

    Sizes along one dimension that are equal in the example get one name. That of the first input's first
    dimension is `BATCH`.
    """

    def __init__(self, shapes: list[torch.Size]) -> None:
        free = [(dim, size) for shape in shapes for dim, size in enumerate(shape) if _is_free(size)]
        self._sizes: list[SymInt] = [size for _, size in free]
        self._names: dict[Any, str] = {}  # By SymPy symbol.
        self._examples: dict[str, int] = {}
        names_by_example: dict[tuple[int, int], str] = {}
        batch_example = export.example_of(shapes[0][0]) if free and _is_free(shapes[0][0]) else None
        for dim, size in free:
            symbol = export.expression_of(size)
            if not symbol.is_Symbol or symbol in self._names:
                continue
            example = export.example_of(size)
            new_name = BATCH if (dim, example) == (0, batch_example) else f"size{len(names_by_example)}"
            name = names_by_example.setdefault((dim, example), new_name)
            self._names[symbol] = name
            self._examples[name] = example

    def type_of(self, value: object) -> ValueType:
        """The type of a traced value."""
        if not isinstance(value, Tensor):
            return ValueType(NUMBER, [])
        return ValueType(DTYPE_NAMES[value.dtype], [self._convert(size) for size in value.shape])

    def guards(self) -> list[Expression]:
        """What the traced code assumed of the sizes. A guard that has no expression fixes its sizes."""
        if not self._sizes:
            return []
        guards: list[Expression] = []
        for claim in export.guards_of(self._sizes[0]):
            if not claim.free_symbols or not claim.free_symbols <= self._names.keys():
                continue
            guard = from_sympy(claim, self._names)
            if UNKNOWN in symbols_in(guard):
                names = sorted(self._names[symbol] for symbol in claim.free_symbols)
                guard = ["And", *(["Equality", name, self._examples[name]] for name in names)]
            if guard not in guards:
                guards.append(guard)
        return guards

    def _convert(self, size: int | SymInt) -> Expression:
        return from_sympy(export.expression_of(size), self._names) if _is_free(size) else int(size)


def _lower_graph(module: Any, sizes: _FreeSizes) -> Block:
    """The block for a graph module."""
    export.drop_contiguous_aliases(module.graph)
    block = Block(inputs={}, steps=[], results=None)
    for node in module.graph.nodes:
        if node.op == "placeholder":
            block.inputs[node.name] = sizes.type_of(node.meta.get("val"))
        elif node.op == "output":
            block.results = _lower_tree(node.args[0])
        elif node.op == "call_function" and str(node.target) != _IMPLIED_BY_THE_SIGNATURE:
            block.steps.append(_lower_call(module, node, sizes))
    return block


def _lower_call(module: Any, node: fx.Node, sizes: _FreeSizes) -> ProgramStep:
    value = node.meta.get("val")
    if value is None:
        types = []
    elif isinstance(value, list | tuple):
        types = [sizes.type_of(member) for member in value]
    else:
        types = [sizes.type_of(value)]

    if op_schemas.is_overload(node.target) or node.target in _PYTHON_OP_NAMES:
        op = _PYTHON_OP_NAMES.get(node.target) or str(node.target)
        return ProgramStep(node.name, op, _lower_tree(list(node.args)), _lower_tree(dict(node.kwargs)), types)

    call = _parse_control_flow(node)
    blocks = [_lower_graph(module.get_submodule(body.target), sizes) for body in call.bodies]
    args = _lower_tree(list(call.operands))
    return ProgramStep(node.name, call.op, args, _lower_tree(call.settings), types, blocks)


@dataclasses.dataclass
class _ControlFlowCall:
    """A call of a higher-order operator, in the terms of `operators.CONTROL_FLOW`."""

    op: str
    bodies: list[fx.Node]  # Each names a graph module.
    operands: list[Any]
    settings: dict[str, Any]


def _parse_control_flow(node: fx.Node) -> _ControlFlowCall:
    call: list[Any] = [getattr(node.target, "__name__", ""), *node.args]
    match call:
        case "cond", predicate, if_true, if_false, operands:
            return _ControlFlowCall("cond", [if_true, if_false], operands, {"predicate": predicate})
        case "while_loop", condition, body, carried, fixed:
            operands = [*carried, *fixed]
            return _ControlFlowCall("while_loop", [condition, body], operands, {"carried": len(carried)})
        case "wrap_with_set_grad_enabled", enabled, body, *operands:
            return _ControlFlowCall("grad_mode", [body], operands, {"enabled": enabled})
        case "wrap_with_autocast", device, dtype, enabled, caches, body, *operands:
            settings = {"device_type": device, "dtype": dtype, "enabled": enabled, "cache_enabled": caches}
            return _ControlFlowCall("autocast", [body], operands, settings)
    raise ValueError(f"A program cannot hold {node.target}. Its control flow is cond and while_loop.")


def _lower_tree(value: Any) -> Any:
    """`value` with a `ValueRef` for each node, and with only the containers that the IR has."""
    if isinstance(value, fx.Node):
        return ValueRef(value.name)
    if isinstance(value, ValueRef):
        return value
    if isinstance(value, Mapping):
        items = {key: _lower_tree(item) for key, item in value.items()}
        is_plain = isinstance(value, dict) and not dataclasses.is_dataclass(value)
        return items if is_plain else AttributeDict(items)
    if isinstance(value, list):
        return list(map(_lower_tree, value))
    if isinstance(value, tuple):
        return tuple(map(_lower_tree, value))
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return AttributeDict({name: _lower_tree(getattr(value, name)) for name in names})
    if export.is_registered_container(value):
        raise ValueError(f"A program cannot take or give a {type(value).__name__}. Use tuples and dicts.")
    return value


def _module_outputs(graph: fx.Graph) -> dict[str, str]:
    """For each submodule that gave one tensor, in all its calls together, that value's name."""

    def enclosing_modules(node: fx.Node) -> set[str]:
        return {path for path, _ in node.meta.get("nn_module_stack", {}).values() if path}

    outputs = defaultdict(list)
    for node in graph.nodes:
        if node.op == "call_function" and isinstance(node.meta.get("val"), Tensor):
            live_users = [
                user for user in node.users if user.op == "output" or user.users or user.is_impure()
            ]
            # The value is an output of each module that it leaves on the way to a user.
            exited = {
                path for user in live_users for path in enclosing_modules(node) - enclosing_modules(user)
            }
            for path in sorted(exited):
                outputs[path].append(node.name)
    step_names = {node.name for node in graph.nodes}
    return {path: names[0] for path, names in outputs.items() if len(names) == 1 and path not in step_names}
