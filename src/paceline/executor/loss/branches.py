"""The joint loss where ranks have computed different terms, as `if mask.any(): loss += ...` makes them.

One process would compute each term that any share calls for. So the rank that has them all evaluates its
formula, and the others add what they have. Leaves are matched by where the program computes them.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from paceline.executor.loss import solution
from paceline.executor.loss.counts import Role
from paceline.executor.loss.local_loss import Loss
from paceline.executor.loss.recording.nodes import Leaf, SampleSum, node_of
from paceline.executor.loss.recording.recorder import RECORDER
from paceline.executor.loss.recording.sites import MEMORY
from paceline.executor.loss.solution import Entry, Seeds, UnreadableLossError

Description = dict[str, Any]  # What a rank tells of its loss, as JSON.
Derivatives = dict[str, list[float] | None]  # By a leaf's name.


class BranchedLoss:
    """One rank's loss, with a name for each leaf and for each sum that it has computed but left out."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self._leaves = dict(zip(_names(loss.formula.leaves), loss.formula.leaves, strict=True))
        used = {leaf.key for leaf in loss.formula.sums}
        unused = [node for key, node in RECORDER.latest.items() if key not in used and _is_still_known(node)]
        self._unused = dict(zip(_names(unused), unused, strict=True))

    def describe(self) -> Description:
        """What `choose_rank` and `solve` need of each rank."""
        loss = self._loss
        effective = set(loss.formula.effective_sums())
        entries = dict(zip(self._leaves, loss.report(), strict=True))
        return {
            "entries": entries | {name: loss.entry_of(node) for name, node in self._unused.items()},
            "terms": {name: str(leaf.site) for name, leaf in self._leaves.items() if leaf in effective},
            "structure": loss.formula.structure,
            "has_gradient": loss.root is not None,
            "samples": loss.context.samples,
        }

    def solve(self, ranks: list[Description]) -> tuple[float, Derivatives]:
        """On the rank that `choose_rank` gives: the joint loss, and its derivatives."""
        formula = self._loss.formula
        joint = []
        for name, leaf in self._leaves.items():
            entries = (self._entry_from(rank, name, leaf) for rank in ranks)
            joint.append(solution.combine(leaf, [entry for entry in entries if entry]))
        found = solution.solve(formula, joint, is_of_one_batch=len(ranks) == 1)
        return found.value, dict(zip(self._leaves, found.derivatives, strict=True))

    def seeds(self, derivatives: Derivatives, has_solved: bool) -> Seeds:
        """This rank's seeds. Only the one that has solved the formula seeds its inputs."""
        known = [derivatives.get(name) if has_solved or isinstance(leaf, SampleSum) else None
                 for name, leaf in self._leaves.items()]  # fmt: skip
        seeds = self._loss.seeds(known, of_inputs=1.0)
        for name, node in self._unused.items():
            if node.root and (values := derivatives.get(name)):
                seeds.append((node.root, solution.seed_of_sum(node, values)))
        return seeds

    def _entry_from(self, rank: Description, name: str, leaf: Leaf) -> Entry | None:
        """What another rank adds to one of this rank's leaves."""
        entry: Entry | None = rank["entries"].get(name)
        if isinstance(leaf, SampleSum):
            if entry and len(entry) != 1 + leaf.size:
                raise UnreadableLossError(f"the sum at {leaf.site} has another shape on each rank")
            return entry or self._entry_of_skipped(rank, leaf)
        if entry:  # In another formula a constant may differ, as the length of a list of terms does.
            is_constant = entry[0] in (Role.CONSTANT, Role.OF_PARAMETERS)
            return None if is_constant and rank["structure"] != self._loss.formula.structure else entry
        samples = self._loss.context.samples
        if (
            leaf.key in MEMORY.scalings
            and samples
            and solution.entry_of_input(leaf, Role.COUNT)[2] % samples == 0
        ):
            raise UnreadableLossError(f"only some ranks reach {leaf.site}, whose count may be of all samples")
        return None

    def _entry_of_skipped(self, rank: Description, node: SampleSum) -> Entry | None:
        """A sum that a rank has skipped is zero there. A mean over all samples still counts that rank's."""
        is_selected = node.key in MEMORY.selected
        if is_selected and f"{node.key}:0" in rank["entries"]:
            raise UnreadableLossError(
                f"ranks reach {node.site} unequally often, so its results do not match up"
            )
        count = node.reduction.mean_over
        samples = self._loss.context.samples
        if not isinstance(count, int) or is_selected or node.key not in MEMORY.watched:
            return None
        if not samples or not rank["samples"]:
            raise UnreadableLossError(
                f"only some ranks reach {node.site}, and the shares' sizes are not known"
            )
        return [count / samples * rank["samples"], *[0.0] * node.size]


def choose_rank(ranks: list[Description | None]) -> int:
    """The first rank whose loss has every rank's terms.

    Raises:
        UnreadableLossError: If there is none.
    """
    real = {index: rank for index, rank in enumerate(ranks) if rank}
    chosen = max(real, key=lambda index: (len(real[index]["terms"]), real[index]["has_gradient"]))
    for rank in real.values():
        for name, site in rank["terms"].items():
            if name not in real[chosen]["terms"]:
                raise UnreadableLossError(
                    f"no rank has all of its terms: some skip {site}. Compute each term on all ranks, even "
                    "from no samples"
                )
    return chosen


def _names(leaves: Iterable[Leaf]) -> list[str]:
    """A leaf's name is its key, and how many before it have that key too."""
    seen: Counter[int] = Counter()
    names = []
    for leaf in leaves:
        names.append(f"{leaf.key}:{seen[leaf.key]}")
        seen[leaf.key] += 1
    return names


def _is_still_known(node: SampleSum) -> bool:
    """Whether a sum's value, and its root if it has a gradient, can be had."""
    result = node.result()
    if result is not None and node_of(result) is node:
        node.keep(result)
    return node.has_values and (node.root is not None or not node.has_grad)
