"""From a module, through `torch.export`, to a description and weights."""

import contextlib
import dataclasses
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from paceline.program.capture import small_sizes
from paceline.program.ir import operators
from paceline.program.ir.nodes import NUMBER, Block, Description, Form, Record, Ref, Step
from paceline.program.ir.signature import Signature
from paceline.program.ir.sizes import BATCH, UNKNOWN, Expression, from_sympy, mentioned
from paceline.program.ir.weights import Weight
from paceline.values.format import DTYPE_NAMES

_PYTHON_NAMES = {function: name for name, function in operators.PYTHON.items()}
_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_IMPLIED_BY_THE_INPUTS = "aten._assert_tensor_metadata.default"
_ALIAS, _CONTIGUOUS = torch.ops.aten.alias.default, torch.ops.aten.contiguous.default


Captured = tuple[Description, dict[str, Weight]]


def capture(
    module: nn.Module, example: Any, free_dims: Sequence[int], make: Callable[..., nn.Module]
) -> Captured:
    """`make` turns what is captured into something to run."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"A program is captured from a torch.nn.Module, not {type(module).__name__}.")
    if not isinstance(example, Tensor | tuple | list | Mapping):
        raise TypeError(f"Example inputs are a tensor, a tuple or a dict, not {type(example).__name__}.")
    if not all(type(dim) is int and dim >= 0 for dim in free_dims):
        raise ValueError(f"free_dims counts dimensions from 0, and cannot be {free_dims!r}.")
    args = (
        () if isinstance(example, Mapping) else (example,) if isinstance(example, Tensor) else tuple(example)
    )
    kwargs = dict(example) if isinstance(example, Mapping) else {}
    declared = inspect.signature(module.forward)
    declared.bind(*args, **kwargs)
    order = {name: index for index, name in enumerate(declared.parameters)}
    kwargs = dict(sorted(kwargs.items(), key=lambda item: order.get(item[0], len(order))))
    positional = [each for each in declared.parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names = [positional[at].name if at < len(positional) else f"args[{at}]" for at in range(len(args))]
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.dim()]

    def traced(doubles: bool) -> Captured:
        with small_sizes.questions() as doubted:
            description, weights = _traced(module, (args, kwargs), names, free_dims, doubles)
        if doubted:
            small_sizes.rule_out(doubted, description, module, make(description, weights), (args, kwargs))
        return description, weights

    if 0 in free_dims and tensors and len(tensors[0]) == 1:  # Tracing takes a size of 1 for a constant.
        with contextlib.suppress(Exception):  # If two rows cannot stand for one, the batch is fixed at one.
            description, weights = traced(doubles=True)
            signature = Signature(description)
            signature.sizes(signature.tensors(args, kwargs))
            return description, weights
    return traced(doubles=False)


def _traced(
    module: nn.Module, examples: Any, names: list[str], free_dims: Sequence[int], doubles: bool
) -> Captured:
    def stand_in(tensor: Tensor) -> Tensor:
        if doubles and tensor.shape[:1] == (1,):
            tensor = torch.cat([tensor, tensor])
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"The tensor attributes? \S*_flat_weights")  # Of every nn.LSTM.
        args, kwargs = pytree.tree_map_only(Tensor, stand_in, examples)
        exported = _export(module, args, kwargs, free_dims, strict=False)
        if 0 in free_dims and not _has_free_batch(exported):
            with contextlib.suppress(Exception):  # Only Dynamo keeps `len(x)` free, but it traces less.
                second = _export(module, args, kwargs, free_dims, strict=True)
                exported = second if _has_free_batch(second) else exported
    return _described(exported, names, module.training), _weights(exported)


def _export(module: nn.Module, args: Any, kwargs: Any, free: Sequence[int], strict: bool) -> ExportedProgram:
    shapes: Any = ShapesCollection()
    for leaf in pytree.tree_leaves((args, kwargs)):
        if isinstance(leaf, Tensor):
            shapes[leaf] = {dim: Dim.AUTO for dim in free if dim < leaf.dim()}
    with mock.patch.object(Tensor, "contiguous", _contiguous):
        return torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=strict)


def _contiguous(tensor: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
    """The method leaves no step where the example is contiguous, and the program's input may not be.

    Without the alias, which `_block` drops, tracing would take every later use of `tensor` for the result's.
    """
    return _CONTIGUOUS(_ALIAS(tensor), memory_format=memory_format)


def _given(exported: ExportedProgram) -> list[fx.Node]:
    nodes = zip(
        exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True
    )
    return [node for node, spec in nodes if spec.kind is InputKind.USER_INPUT]


def _given_shapes(exported: ExportedProgram) -> list[torch.Size]:
    values = (node.meta.get("val") for node in _given(exported))
    return [value.shape for value in values if isinstance(value, Tensor) and value.dim()]


def _is_free(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _has_free_batch(exported: ExportedProgram) -> bool:
    return all(_is_free(shape[0]) for shape in _given_shapes(exported)[:1])


class _Sizes:
    """Names the inputs' free sizes. Those of one dimension that are equal in the example are one size."""

    def __init__(self, shapes: list[torch.Size]) -> None:
        self.names: dict[Any, str] = {}
        self._environment: Any = None
        by_example: dict[tuple[int, int], str] = {}
        free: list[tuple[int, Any]] = [
            each for shape in shapes for each in enumerate(shape) if _is_free(each[1])
        ]
        self._examples = {}
        for dim, size in free:
            self._environment, example = size.node.shape_env, size.node.hint
            if (symbol := size.node.expr).is_Symbol and symbol not in self.names:
                is_batch = dim == 0 and _is_free(shapes[0][0]) and example == free[0][1].node.hint
                name = by_example.setdefault((dim, example), BATCH if is_batch else f"size{len(by_example)}")
                self.names[symbol], self._examples[name] = name, example

    def form(self, value: Any) -> Form:
        if not isinstance(value, Tensor):
            return Form(NUMBER, [])
        shape: Any = value.shape
        sizes = [from_sympy(size.node.expr, self.names) if _is_free(size) else int(size) for size in shape]
        return Form(DTYPE_NAMES[value.dtype], sizes)

    def conditions(self) -> list[Expression]:
        """What the traced code asked about sizes. A question that has no expression fixes its sizes."""
        found: list[Expression] = []
        for guard in self._environment.guards if self._environment else ():
            claim = self._environment.replace(guard.expr)
            if not claim.free_symbols or not claim.free_symbols <= self.names.keys():
                continue
            if UNKNOWN in mentioned(condition := from_sympy(claim, self.names)):
                names = sorted(self.names[symbol] for symbol in claim.free_symbols)
                condition = ["And", *(["Equality", name, self._examples[name]] for name in names)]
            found += [condition] if condition not in found else []
        return found


def _described(exported: ExportedProgram, names: list[str], training: bool) -> Description:
    signature = exported.graph_signature
    odd: list[Any] = [
        spec for spec in signature.input_specs if spec.kind not in (*_WEIGHTS, InputKind.USER_INPUT)
    ]
    if odd := odd + [spec for spec in signature.output_specs if spec.kind is not OutputKind.USER_OUTPUT]:
        raise ValueError(f"A program cannot hold {odd[0].arg.name}, which is a {odd[0].kind.name.lower()}.")
    sizes = _Sizes(_given_shapes(exported))
    block = _block(exported.graph_module, sizes)
    leaves = []
    for node in _given(exported):
        leaves.append(Ref(node.name) if isinstance(value := node.meta.get("val"), Tensor) else value)
        if not isinstance(value, Tensor):
            del block.inputs[node.name]
    args, kwargs = pytree.tree_unflatten(leaves, exported.call_spec.in_spec)
    block.results = _tree(pytree.tree_unflatten(block.results, exported.call_spec.out_spec))
    arguments = _tree(dict(zip(names, args, strict=True)) | kwargs)
    weights = {spec.arg.name: str(spec.target) for spec in signature.input_specs if spec.kind in _WEIGHTS}
    return Description(block, arguments, weights, sizes.conditions(), _modules(exported.graph), training)


def _weights(exported: ExportedProgram) -> dict[str, Weight]:
    kept = {path: Weight(tensor, True) for path, tensor in exported.state_dict.items()}
    tensors = {path: value for path, value in exported.constants.items() if isinstance(value, Tensor)}
    return kept | {path: Weight(tensor, False) for path, tensor in tensors.items()}


def _block(module: Any, sizes: _Sizes) -> Block:
    for alias in module.graph.find_nodes(op="call_function", target=_ALIAS):
        if [user.target for user in alias.users] == [_CONTIGUOUS]:
            alias.replace_all_uses_with(alias.args[0])
            module.graph.erase_node(alias)
    block = Block({}, [], None)
    for node in module.graph.nodes:
        if node.op == "placeholder":
            block.inputs[node.name] = sizes.form(node.meta.get("val"))
        elif node.op == "output":
            block.results = _tree(node.args[0])
        elif node.op == "call_function" and str(node.target) != _IMPLIED_BY_THE_INPUTS:
            block.steps.append(_step(module, node, sizes))
    return block


def _step(module: Any, node: fx.Node, sizes: _Sizes) -> Step:
    value, target, args = node.meta.get("val"), node.target, list[Any](node.args)
    members = value if isinstance(value, list | tuple) else [] if value is None else [value]
    forms = list(map(sizes.form, members))
    if isinstance(target, torch._ops.OpOverload) or target in _PYTHON_NAMES:
        op = _PYTHON_NAMES.get(target) or str(target)
        return Step(node.name, op, _tree(args), _tree(dict(node.kwargs)), forms)
    called: list[Any] = [getattr(target, "__name__", ""), *args]
    match called:
        case "cond", predicate, first, second, operands:
            op, bodies, settings = "cond", [first, second], [predicate]
        case "while_loop", first, second, carried, fixed:
            op, bodies, settings, operands = "while_loop", [first, second], [len(carried)], [*carried, *fixed]
        case "wrap_with_set_grad_enabled", enabled, body, *operands:
            op, bodies, settings = "grad_mode", [body], [enabled]
        case "wrap_with_autocast", device, dtype, enabled, caches, body, *operands:
            op, bodies, settings = "autocast", [body], [device, dtype, enabled, caches]
        case _:
            raise ValueError(f"A program cannot hold {target}. Its control flow is cond and while_loop.")
    kwargs = dict(zip(operators.CONTROL[op][2], settings, strict=True))
    blocks = [_block(module.get_submodule(body.target), sizes) for body in bodies]
    return Step(node.name, op, _tree(list(operands)), _tree(kwargs), forms, blocks)


def _tree(value: Any) -> Any:
    if isinstance(value, fx.Node):
        return Ref(value.name)
    if isinstance(value, Mapping):
        items = {key: _tree(item) for key, item in value.items()}
        return items if isinstance(value, dict) and not dataclasses.is_dataclass(value) else Record(items)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_tree, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, Ref):
        return Record({field.name: _tree(getattr(value, field.name)) for field in dataclasses.fields(value)})
    if not pytree.tree_is_leaf(value):
        raise ValueError(f"A program cannot take or give a {type(value).__name__}. Use tuples and dicts.")
    return value


def _modules(graph: fx.Graph) -> dict[str, str]:
    """For each submodule that gave one tensor, in all its calls together, that value's name."""

    def paths(node: fx.Node) -> set[str]:
        return {path for path, _ in node.meta.get("nn_module_stack", {}).values() if path}

    given = defaultdict(list)
    for node in graph.nodes:
        if node.op == "call_function" and isinstance(node.meta.get("val"), Tensor):
            users = [user for user in node.users if user.op == "output" or user.users or user.is_impure()]
            for path in sorted({path for user in users for path in paths(node) - paths(user)}):
                given[path].append(node.name)
    taken = {node.name for node in graph.nodes}
    return {path: names[0] for path, names in given.items() if len(names) == 1 and path not in taken}
