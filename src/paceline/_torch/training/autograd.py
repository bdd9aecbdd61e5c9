"""Autograd's graph and engine: the kinds of nodes, and running a backward pass."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd import graph
from torch.autograd.graph import GradientEdge

from paceline._torch.probe import PrivateApi

Node = Any  # Its attributes depend on the operator.


def _probe_reduction() -> object:
    with torch.inference_mode(False), torch.enable_grad():
        node: Node = torch.ones(1, device="cpu", requires_grad=True).mean(0).grad_fn
    return node._saved_dim, node._saved_self_sym_sizes


REDUCED_DIMENSIONS = PrivateApi(
    "Reading a chain of reductions outside a watched step", probe=_probe_reduction
)
NODE_COUNTER = PrivateApi("Watching a step after its graph has changed", "torch.autograd:_get_sequence_nr")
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


def reduced_rows(node: Node) -> int | None:
    """The size of dimension 0, if a sum's or a mean's node covers that. Needs `REDUCED_DIMENSIONS`."""
    sizes = node._saved_self_sym_sizes
    reduced = getattr(node, "_saved_dim", None) or (0,)
    # Some releases show a negative dimension as an unsigned one.
    covers_first = any(dimension in (0, -len(sizes), 2**64 - len(sizes)) for dimension in reduced)
    return sizes[0] if sizes and covers_first else None


def count_nodes() -> int:
    """How many autograd nodes this thread has made, or 0 if that cannot be told."""
    return torch.autograd._get_sequence_nr() if NODE_COUNTER.is_available else 0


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
    pending: list[Node] = [each.grad_fn for each in outputs if isinstance(each, torch.Tensor)]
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
