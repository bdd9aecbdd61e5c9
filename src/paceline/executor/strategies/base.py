"""The graph of a training step, and the rewrites of it that make the strategies."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from paceline.executor.grads.buckets import Bucket
from paceline.executor.strategies.server.strategy import RemoteUpdate
from paceline.graph.ssa import Graph, Operation

if TYPE_CHECKING:
    from paceline.executor.step import Step

_BUCKET = "all-reduce of a bucket"
WAITS = ("weigh", "meet")  # The operations in which a rank waits for slower ones.


def variable(step: "Step", bucket: Bucket) -> str:
    return f"bucket {step.layout.buckets.index(bucket)}"


def all_reduce(step: "Step", updates: bool) -> Graph:
    """Every rank gets the joint gradient and runs the optimizers, or without `updates` is left with it.

    All collectives write "wire", which gives them one order on every rank.
    """
    buckets = tuple(variable(step, bucket) for bucket in step.layout.buckets)
    inline = partial(Operation, inline=True)
    operations = [
        inline("weigh", step.weigh, ("loss",), ("shares", "wire")),
        inline("backward", step.backward, ("loss", "shares", "parameters"), (*buckets, "marks")),
        inline("meet", step.tally.meet, ("marks",), ("marks", "wire")),
        *(
            inline(
                f"all-reduce {name}",
                partial(step.reduce, bucket),
                (name, "marks"),
                (name, "wire"),
                kind=_BUCKET,
            )
            for name, bucket in zip(buckets, step.layout.buckets, strict=True)
        ),
        inline("join", partial(step.joining.join, not updates), (*buckets, "marks"), ("gradients", "wire")),
    ]
    if step.max_grad_norm is not None:
        clip = partial(step.joining.clip, step.max_grad_norm)
        operations.append(inline("clip", clip, ("gradients",), ("gradients", "wire")))
    if updates and step.tables:
        operations.append(inline("push to tables", step.push, ("gradients", "tables"), ("tables",)))
    if updates:
        operations.append(
            inline("optimizer", step.optimize, ("gradients", "parameters", "state"), ("parameters", "state"))
        )
    if step.buffers:
        operations.append(
            inline("broadcast buffers", step.synchronise, ("buffers", "shares"), ("buffers", "wire"))
        )
    return Graph(operations)


def reduce(step: "Step", graph: Graph) -> Graph:
    """The all-reduce of our own rules' buckets and their optimizers' step become one pass."""
    fused = tuple(variable(step, bucket) for bucket in step.layout.buckets if bucket.is_fused)

    def rule(operation: Operation) -> Iterator[Operation]:
        if operation.run == step.optimize:
            reads, writes = (*fused, *operation.reads), (*operation.writes, "wire")
            yield Operation("reduce and update", step.update, reads, writes, inline=True)
            if len(step.layout.fused) == len(step.layout.parameters):
                return
        if not (operation.kind == _BUCKET and operation.reads[0] in fused and not step.joining.sums_first):
            yield operation

    return graph.rewrite(rule)


def parameter_server(step: "Step", remote: RemoteUpdate, graph: Graph) -> Graph:
    """Reduce and update become send and recv. Only clipping still needs the joint gradient on the ranks."""
    buckets = tuple(variable(step, bucket) for bucket in step.layout.buckets)

    def rule(operation: Operation) -> Iterator[Operation]:
        if operation.run == step.optimize:
            yield Operation(
                "send", step.send, (*buckets, "gradients", "parameters"), ("store", "wire"), inline=True
            )
            yield Operation("recv", remote.receive, ("store",), ("parameters",), inline=True)
        elif operation.kind != _BUCKET or step.max_grad_norm is not None:
            yield operation

    return graph.rewrite(rule)


def overlap(graph: Graph) -> Graph:
    """Buckets leave as the backward pass finishes them, on a wire of their own, from another thread.

    That pays on a network. In shared memory the reduction is work for the very cores that the pass is using.
    """

    def rule(operation: Operation) -> Iterator[Operation]:
        name = operation.reads[0]
        is_bucket = operation.kind == _BUCKET
        yield (
            replace(operation, reads=(name,), writes=(name, "bucket wire"), inline=False)
            if is_bucket
            else operation
        )

    return graph.rewrite(rule)
