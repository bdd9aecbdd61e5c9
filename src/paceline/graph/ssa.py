"""Operations on versioned variables. Every write makes a new version, and the order follows from that."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import graphviz


class Value(NamedTuple):
    """One version of a variable. Version 0 is what it holds before the graph runs."""

    variable: str
    version: int

    def __str__(self) -> str:
        return f"{self.variable}@{self.version}"


@dataclass(frozen=True, eq=False)
class Operation:
    """A function and the variables that it touches.

    Among ready operations the highest `priority` starts first. An `inline` one runs in the thread that runs
    the graph: it needs that thread's state, or is too short to be worth handing over.
    """

    name: str
    run: Callable[..., object]
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    priority: int = 0
    inline: bool = False
    kind: str = ""  # For rewrites to recognise it by.


@dataclass(eq=False)
class Node:
    """An operation in its place in a graph, with all that must come before it."""

    operation: Operation
    inputs: list[Value]  # Read after write.
    outputs: list[Value]
    replaced: list[Value]  # Write after write.
    readers: list["Node"] = field(repr=False)  # Write after read: those that need the replaced versions.


class Versions:
    """Places each new operation after those before it, and keeps only what later ones may wait for."""

    def __init__(self) -> None:
        self._versions: dict[str, int] = {}
        self._readers: dict[str, dict[Node, None]] = {}

    def place(self, operation: Operation) -> Node:
        reads, writes = dict.fromkeys(operation.reads), dict.fromkeys(operation.writes)
        inputs, replaced = (
            [Value(name, self._versions.get(name, 0)) for name in part] for part in (reads, writes)
        )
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
    """Any schedule that respects the edges gives the result of running the operations in their order."""

    def __init__(self, operations: Iterable[Operation] = ()) -> None:
        self.nodes: list[Node] = []
        self._versions = Versions()
        for operation in operations:
            self.add(operation)

    @property
    def operations(self) -> list[Operation]:
        return [node.operation for node in self.nodes]

    def add(self, operation: Operation) -> Node:
        self.nodes.append(self._versions.place(operation))
        return self.nodes[-1]

    def rewrite(self, rule: Callable[[Operation], Iterable[Operation]]) -> "Graph":
        """A new graph, with each operation replaced by those that `rule` gives for it."""
        return Graph(new for operation in self.operations for new in rule(operation))

    def dot(self) -> str:
        """Graphviz text. Boxes are operations; a dashed edge only keeps a write from coming too early."""
        return self._picture().source

    def __str__(self) -> str:
        def line(node: Node) -> str:
            outputs, inputs = (", ".join(map(str, values)) for values in (node.outputs, node.inputs))
            return f"{outputs or '_'} = {node.operation.name}({inputs})"

        return "\n".join(map(line, self.nodes))

    __repr__ = __str__

    def _repr_svg_(self) -> str | None:
        """The picture that a notebook shows. Where Graphviz is not installed it shows the text."""
        try:
            return self._picture().pipe(format="svg", encoding="utf-8")
        except graphviz.ExecutableNotFound:
            return None

    def _picture(self) -> Any:
        picture = graphviz.Digraph(node_attr={"fontname": "sans-serif", "fontsize": "11", "height": "0.3"})
        names: dict[Node | Value, str] = {}

        def name(item: Node | Value) -> str:
            if item not in names:
                names[item] = f"n{len(names)}"
                if isinstance(item, Node):
                    picture.node(
                        names[item], graphviz.escape(item.operation.name), shape="box", style="filled"
                    )
                else:
                    picture.node(names[item], graphviz.escape(str(item)), shape="plaintext")
            return names[item]

        for node in self.nodes:
            own = name(node)
            picture.edges([(name(value), own) for value in node.inputs])
            picture.edges([(own, name(value)) for value in node.outputs])
            unread = [value for value in node.replaced if value.version and value not in node.inputs]
            before: list[Node | Value] = [*unread, *node.readers]
            for earlier in before:
                picture.edge(name(earlier), own, style="dashed")
        return picture
