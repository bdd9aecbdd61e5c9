"""The private parts of `torch.export`: pytrees, symbolic sizes, and the methods that a trace overrides.

A capture has no other path, so it calls `EXPORT.require()` before it uses anything here.
"""

import contextlib
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
from torch import SymInt, Tensor, fx
from torch.export import ExportedProgram

from paceline._torch.probe import PrivateApi

Comparison = Callable[..., bool]

_COMPARISONS: dict[str, Comparison] = {
    "__bool__": bool,
    "__eq__": operator.eq,
    "__ne__": operator.ne,
    "__lt__": operator.lt,
    "__le__": operator.le,
    "__gt__": operator.gt,
    "__ge__": operator.ge,
}
# Dynamo interprets the model's bytecode, so it is these modules that make the model's comparisons.
_DYNAMO_INTERPRETERS = ("torch._dynamo.utils", "torch._dynamo.symbolic_convert")

EXPORT = PrivateApi(
    "Program.capture",
    "torch.utils._pytree:tree_leaves",
    "torch.utils._pytree:tree_map_only",
    "torch.utils._pytree:tree_is_leaf",
    "torch.utils._pytree:tree_unflatten",
    "torch.export:ExportedProgram.call_spec",
    "torch.fx.experimental.sym_node:SymNode.expr",  # Importing that module gives `SymInt` its comparisons.
    "torch.fx.experimental.sym_node:SymNode.hint",
    "torch.fx.experimental.symbolic_shapes:ShapeEnv.replace",
    *(f"{module}:__name__" for module in _DYNAMO_INTERPRETERS),
)

_ALIAS = torch.ops.aten.alias.default
_CONTIGUOUS = torch.ops.aten.contiguous.default

# A trace overrides methods of classes and puts fake tensors in its module, so it excludes other captures.
CAPTURE_LOCK = threading.RLock()


def input_tensors(inputs: Any) -> list[Tensor]:
    """The tensors in a module's arguments, in the order in which `torch.export` finds them."""
    return [leaf for leaf in torch.utils._pytree.tree_leaves(inputs) if isinstance(leaf, Tensor)]


def map_input_tensors(function: Callable[[Tensor], Tensor], inputs: Any) -> Any:
    """A copy of a module's arguments, with `function` applied to each of their `input_tensors`."""
    return torch.utils._pytree.tree_map_only(Tensor, function, inputs)


def is_registered_container(value: object) -> bool:
    """Whether `torch.export` looks inside `value` for tensors."""
    return not torch.utils._pytree.tree_is_leaf(value)


def unflatten_inputs(exported: ExportedProgram, leaves: Sequence[Any]) -> tuple[tuple, dict[str, Any]]:
    """The module's `args` and `kwargs`, rebuilt from a value for each of the graph's user inputs."""
    return torch.utils._pytree.tree_unflatten(leaves, exported.call_spec.in_spec)


def unflatten_outputs(exported: ExportedProgram, leaves: Sequence[Any]) -> Any:
    """The module's result, rebuilt from a value for each of the graph's outputs."""
    return torch.utils._pytree.tree_unflatten(leaves, exported.call_spec.out_spec)


def expression_of(size: SymInt) -> Any:
    """The SymPy expression of a symbolic size."""
    return size.node.expr


def example_of(size: SymInt) -> int:
    """The value that a symbolic size has for the example inputs."""
    return size.node.hint


def guards_of(size: SymInt) -> list[Any]:
    """As SymPy expressions, all that was assumed of any size in the trace that `size` comes from."""
    environment = size.node.shape_env
    return [environment.replace(guard.expr) for guard in environment.guards]


def recording_contiguous() -> AbstractContextManager[None]:
    """Around an export: make each `x.contiguous()` a node. Call `drop_contiguous_aliases` on the graphs.

    The method leaves no node where the example is contiguous, and a later input may not be. A
    `TorchFunctionMode` cannot replace it everywhere: it is off inside the branches of `torch.cond`, and
    inside functions such as `multi_head_attention_forward`.
    """
    return _overriding_in_this_thread(Tensor, {"contiguous": _contiguous_of_alias})


def drop_contiguous_aliases(graph: fx.Graph) -> None:
    """Remove the `alias` that `recording_contiguous` put before each `contiguous`."""
    for alias in graph.find_nodes(op="call_function", target=_ALIAS):
        if [user.target for user in alias.users] == [_CONTIGUOUS]:
            alias.replace_all_uses_with(alias.args[0])
            graph.erase_node(alias)


def _contiguous_of_alias(
    tensor: Tensor, memory_format: torch.memory_format = torch.contiguous_format
) -> Tensor:
    """Without the alias, tracing would take every later use of `tensor` for a use of the result."""
    return _CONTIGUOUS(_ALIAS(tensor), memory_format=memory_format)


def observing_size_comparisons(
    observe: Callable[[Comparison, tuple[Any, ...]], None],
) -> AbstractContextManager[None]:
    """Around an export: call `observe(comparison, operands)` whenever the model compares a symbolic size.

    PyTorch has no hook for this. A comparison that the range of a size decides, such as `batch == 1` for a
    batch of 2 or more, leaves neither a guard nor a node, and no `TorchFunctionMode` sees it.
    """

    def observed(name: str) -> Callable[..., Any]:
        method = getattr(SymInt, name)

        def compare(*operands: Any) -> Any:
            if _runs_the_model(sys._getframe(1)):
                observe(_COMPARISONS[name], operands)
            return method(*operands)

        return compare

    return _overriding_in_this_thread(SymInt, {name: observed(name) for name in _COMPARISONS})


def _runs_the_model(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    return module.partition(".")[0] != "torch" or module in _DYNAMO_INTERPRETERS


@contextlib.contextmanager
def _overriding_in_this_thread(owner: type, methods: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Replace methods of a class, for this thread only. One thread at a time may be inside."""
    with CAPTURE_LOCK, contextlib.ExitStack() as restore:
        for name, replacement in methods.items():
            original = inspect.getattr_static(owner, name)
            is_inherited = name not in vars(owner)
            setattr(owner, name, _ThreadLocalMethod(original, replacement))
            if is_inherited:
                restore.callback(delattr, owner, name)
            else:
                restore.callback(setattr, owner, name, original)
        yield


class _ThreadLocalMethod:
    """A method that is `replacement` in the thread that made it, and `original` in every other."""

    def __init__(self, original: Any, replacement: Any) -> None:
        self._original = original
        self._replacement = replacement
        self._thread = threading.get_ident()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        method = self._replacement if threading.get_ident() == self._thread else self._original
        return method.__get__(instance, owner)
