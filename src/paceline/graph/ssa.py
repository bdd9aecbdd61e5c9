"""A graph of operations in static single assignment (SSA) form.

Each write to a variable makes a new version of it, and the graph's edges follow from which versions an
operation reads and replaces.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import graphviz


class Value(NamedTuple):
    """One version of a variable. Version 0 is what it holds before the graph runs."""

    variable: str
    version: int

    def __str__(self) -> str:
        return f"{self.variable}@{self.version}"


@dataclass(frozen=True, eq=False)
class Operation:
    """A function, and the variables that it reads and writes.

    Attributes:
        name: What pictures and traces call it.
        run: Called with the values of `arguments`. It returns those of `results`: nothing, one value, or a
            tuple of several.
        reads: State that it reads without being passed it, such as a model's parameters.
        writes: State that it changes in place.
        priority: Among ready operations, the highest starts first.
        inline: Whether it runs in the thread that runs the graph, because it needs that thread's state or
            is too short to be worth another thread.
        arguments: The variables whose values it is passed.
        results: The variables whose values it returns.
    """

    name: str
    run: Callable[..., object]
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    priority: int = 0
    inline: bool = False
    arguments: tuple[str, ...] = ()
    results: tuple[str, ...] = ()


@dataclass(eq=False)
class Node:
    """An operation in its place in a graph, with all that must come before it."""

    operation: Operation
    inputs: list[Value]  # Read after write.
    outputs: list[Value]
    replaced: list[Value]  # Write after write.
    readers: list["Node"] = field(repr=False)  # Write after read: those that need the replaced versions.


class Versions:
    """The latest version of each variable and its readers: all that a later operation may wait for."""

    def __init__(self) -> None:
        self._versions: dict[str, int] = {}
        self._readers: dict[str, dict[Node, None]] = {}

    def place(self, operation: Operation) -> Node:
        """Make the node of an operation that comes after all those placed so far."""
        reads = dict.fromkeys(operation.arguments + operation.reads)
        writes = dict.fromkeys(operation.results + operation.writes)
        inputs = [Value(name, self._versions.get(name, 0)) for name in reads]
        replaced = [Value(name, self._versions.get(name, 0)) for name in writes]
        outputs = [Value(name, version + 1) for name, version in replaced]
        readers = dict.fromkeys(reader for name in writes for reader in self._readers.pop(name, ()))
        node = Node(operation, inputs, outputs, replaced, list(readers))
        self._versions.update(outputs)
        for name in reads.keys() - writes.keys():
            self._readers.setdefault(name, {})[node] = None
        return node

    def retire(self, node: Node) -> None:
        """Forget an operation that has run and will not run again."""
        for name, _ in node.inputs:
            self._readers.get(name, {}).pop(node, None)


class Graph:
    """Operations and their dependencies. It prints as text, and a notebook draws it.

    Any schedule that respects the edges gives the result of running the operations in their order.
    """

    def __init__(self, operations: Iterable[Operation] = ()) -> None:
        self.nodes: list[Node] = []
        self._versions = Versions()
        for operation in operations:
            self.add(operation)

    @property
    def operations(self) -> list[Operation]:
        """The operations, in the order in which they were added."""
        return [node.operation for node in self.nodes]

    def add(self, operation: Operation) -> Node:
        """Append an operation, and return its node."""
        node = self._versions.place(operation)
        self.nodes.append(node)
        return node

    def dot(self) -> str:
        """The graph as Graphviz text.

        Boxes are operations. A dashed edge carries no value: it only keeps a write from coming too early.
        """
        return self._picture().source

    def __str__(self) -> str:
        lines = []
        for node in self.nodes:
            outputs = ", ".join(map(str, node.outputs))
            inputs = ", ".join(map(str, node.inputs))
            lines.append(f"{outputs or '_'} = {node.operation.name}({inputs})")
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_svg_(self) -> str | None:
        """The picture that a notebook shows. Where Graphviz is not installed it shows the text."""
        try:
            return self._picture().pipe(format="svg", encoding="utf-8")
        except graphviz.ExecutableNotFound:
            return None

    def _picture(self) -> graphviz.Digraph:
        picture = graphviz.Digraph(node_attr={"fontname": "sans-serif", "fontsize": "11", "height": "0.3"})
        ids: dict[Node | Value, str] = {}

        def id_of(item: Node | Value) -> str:
            if item not in ids:
                ids[item] = f"n{len(ids)}"
                if isinstance(item, Node):
                    picture.node(ids[item], graphviz.escape(item.operation.name), shape="box", style="filled")
                else:
                    picture.node(ids[item], graphviz.escape(str(item)), shape="plaintext")
            return ids[item]

        for node in self.nodes:
            own = id_of(node)
            picture.edges([(id_of(value), own) for value in node.inputs])
            picture.edges([(own, id_of(value)) for value in node.outputs])
            unread = [value for value in node.replaced if value.version and value not in node.inputs]
            predecessors: list[Node | Value] = [*unread, *node.readers]
            for predecessor in predecessors:
                picture.edge(id_of(predecessor), own, style="dashed")
        return picture
