"""Cuts a graph into chains, so that a scheduler hands threads whole chains instead of single operations."""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline.graph.ssa import Graph, Node, Value


@dataclass
class Chain:
    """Operations of which each waits only for the one before, which nothing else waits for directly."""

    members: list[int]  # Positions in the graph.
    after: list[int]  # The chains that it waits for directly.
    cost: float = 0.0
    remaining: float = 0.0  # The cost of the longest path from its start to the graph's end.


def chains(graph: Graph, costs: Sequence[float]) -> list[Chain]:
    """A graph's chains, in an order in which they can run. Each ends only where the graph forks or joins."""
    before = _direct_predecessors(graph)
    successors = [0] * len(before)
    for earlier in before:
        for position in earlier:
            successors[position] += 1
    found: list[Chain] = []
    chain_of: list[int] = []
    for position, earlier in enumerate(before):
        if len(earlier) == 1 and successors[earlier[0]] == 1:
            chain_of.append(chain_of[earlier[0]])
        else:
            chain_of.append(len(found))
            found.append(Chain([], [chain_of[each] for each in earlier]))
        found[chain_of[-1]].members.append(position)
        found[chain_of[-1]].cost += costs[position]
    for chain in reversed(found):
        chain.remaining += chain.cost
        for index in chain.after:
            found[index].remaining = max(found[index].remaining, chain.remaining)
    return found


def _direct_predecessors(graph: Graph) -> list[list[int]]:
    """For each node, its predecessors, without those that another predecessor already waits for."""
    positions: dict[Node | Value, int] = {}
    ancestors: list[int] = []  # Each a set of positions, as bits.
    before: list[list[int]] = []
    for position, node in enumerate(graph.nodes):
        needs = positions.keys() & {*node.inputs, *node.replaced, *node.readers}
        implied = 0
        direct = []
        for earlier in sorted(map(positions.__getitem__, needs), reverse=True):
            if not implied >> earlier & 1:
                direct.append(earlier)
                implied |= ancestors[earlier]
        ancestors.append(implied | 1 << position)
        before.append(direct)
        positions.update(dict.fromkeys((node, *node.outputs), position))
    return before
