"""Autograd's graph and engine: the kinds of nodes, what they have saved, and running a backward pass."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd import graph
from torch.autograd.graph import GradientEdge

from paceline._torch.probe import PrivateApi

Node = Any  # Its attributes depend on the operator.
Edge = tuple[Node, int]  # A node, and which of its forward function's outputs.


def _probe_sequence_number() -> int:
    with torch.inference_mode(False), torch.enable_grad():
        return sequence_number((torch.ones((), device="cpu", requires_grad=True) / 2).grad_fn)


def _probe_node_state() -> object:
    """It includes each name that a node may lack, since a renamed one would pass for an absent argument."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.ones(1, device="cpu", requires_grad=True)
        results = x.div(2, rounding_mode="floor"), x + x, x * x, x.sum(0)
    nodes: list[Node] = [result.grad_fn for result in results]
    quotient, addition, product, total = nodes
    return (
        quotient._input_metadata[0].shape,
        quotient._saved_other,
        quotient._saved_rounding_mode,
        addition._saved_alpha,
        product._saved_self,
        total._saved_dim,
    )


NODE_STATE = PrivateApi("Reading a loss's counts from its graph", probe=_probe_node_state)
SEQUENCE_NUMBERS = PrivateApi(
    "Reporting the exact joint value of a loss of several terms",
    "torch.autograd:_get_sequence_nr",
    probe=_probe_sequence_number,
)
ENGINE = PrivateApi(
    "Skipping the checks of a backward pass's seeds", "torch.autograd.graph:_engine_run_backward"
)
CALLBACKS = PrivateApi(
    "Taking a table's gradient without a copy", "torch.autograd:Variable._execution_engine.queue_callback"
)


def kind_of(node: Node) -> str:
    """A node's operator: a `MeanBackward1` is a "Mean". A custom function's is "", whatever its name."""
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        return ""
    return type(node).__name__.partition("Backward")[0]


def saved(node: Node, name: str) -> Any:
    """The forward function's argument of this name, or None if the node keeps none. Needs `NODE_STATE`."""
    return getattr(node, "_saved_" + name, None)


def reduces_first_dimension(node: Node, dimensions: int) -> bool:
    """Whether a sum or mean of a tensor of so many dimensions covers dimension 0. Needs `NODE_STATE`."""
    reduced = getattr(node, "_saved_dim", None)
    if not (reduced and dimensions):
        return True
    # Some releases show a negative dimension as an unsigned one.
    return any(dimension in (0, -dimensions, 2**64 - dimensions) for dimension in reduced)


def output_of(edge: Edge) -> Any:
    """The `shape`, `dtype` and `device` of an edge's forward value. Needs `NODE_STATE`."""
    node, index = edge
    return node._input_metadata[index]


def sequence_number(node: Node) -> int:
    """A number that the node got when it was made. Needs `SEQUENCE_NUMBERS`."""
    return node._sequence_nr()


def latest_sequence_number() -> int:
    """That of this thread's newest node. In a kernel, it is the operator's own. Needs `SEQUENCE_NUMBERS`."""
    return torch.autograd._get_sequence_nr() - 1


def run_backward(roots: Sequence[torch.Tensor | GradientEdge], seeds: Sequence[torch.Tensor]) -> None:
    """`torch.autograd.backward` without its checks of the seeds, which cost a small model 2% of its step."""
    if ENGINE.is_available:
        graph._engine_run_backward(
            tuple(roots), tuple(seeds), False, False, (), allow_unreachable=True, accumulate_grad=True
        )
    else:
        torch.autograd.backward(roots, seeds)  # type: ignore[arg-type]


def after_backward(callback: Callable[[], None]) -> None:
    """In a backward pass: have `callback` called when the pass ends. Needs `CALLBACKS`."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def nodes_between(outputs: Iterable[Any], inputs: Iterable[Any] = ()) -> Iterator[Node]:
    """The nodes that lead back from the tensors among `outputs`, as far as those among `inputs`."""
    seen = {None, *(each.grad_fn for each in inputs if isinstance(each, torch.Tensor))}
    pending = [each.grad_fn for each in outputs if isinstance(each, torch.Tensor)]
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending += [following for following, _ in node.next_functions]


def wrap_custom_backward(node: Node, context: Callable[[], AbstractContextManager[None]]) -> None:
    """Have a custom function's backward pass run inside `context()`. Other nodes are left as they are."""
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        method = weakref.WeakMethod(type(node).apply.__get__(node))  # A cycle would keep the graph alive.

        def apply(*gradients: Any) -> Any:
            with context():
                return method()(*gradients)  # type: ignore[misc]

        vars(node)["apply"] = apply
