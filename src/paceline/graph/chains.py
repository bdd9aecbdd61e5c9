"""Cuts a graph into strands: runs of operations that nothing is gained by scheduling one at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline.graph.ssa import Graph, Node, Value


@dataclass
class Chain:
    members: list[int]  # Positions in the graph.
    after: list[int]  # The strands that it waits for directly.
    cost: float = 0.0
    remaining: float = 0.0  # The cost of the longest path from its start to the graph's end.


def chains(graph: Graph, costs: Sequence[float]) -> list[Chain]:
    """In an order in which they can run. A strand ends only where the graph forks or joins."""
    before = _direct_predecessors(graph)
    successors = [0] * len(before)
    for earlier in before:
        for position in earlier:
            successors[position] += 1
    found: list[Chain] = []
    homes: list[int] = []
    for position, earlier in enumerate(before):
        if len(earlier) == 1 and successors[earlier[0]] == 1:
            homes.append(homes[earlier[0]])
        else:
            homes.append(len(found))
            found.append(Chain([], [homes[each] for each in earlier]))
        found[homes[-1]].members.append(position)
        found[homes[-1]].cost += costs[position]
    for chain in reversed(found):
        chain.remaining += chain.cost
        for index in chain.after:
            found[index].remaining = max(found[index].remaining, chain.remaining)
    return found


def _direct_predecessors(graph: Graph) -> list[list[int]]:
    """Without those that another predecessor already waits for."""
    positions: dict[Node | Value, int] = {}
    ancestors: list[int] = []  # Each a set of positions, as bits.
    before: list[list[int]] = []
    for position, node in enumerate(graph.nodes):
        needs = positions.keys() & {*node.inputs, *node.replaced, *node.readers}
        implied, direct = 0, []
        for earlier in sorted(map(positions.__getitem__, needs), reverse=True):
            if not implied >> earlier & 1:
                direct.append(earlier)
                implied |= ancestors[earlier]
        ancestors.append(implied | 1 << position)
        before.append(direct)
        positions.update(dict.fromkeys((node, *node.outputs), position))
    return before
