"""The joint loss where ranks have computed different terms, as `if mask.any(): loss += ...` makes them.

One process would compute each term that any share calls for. So the rank that has them all evaluates its
formula, and the others add what they have. Leaves are matched by a *name*: where the program computes them,
and in which iteration of a loop. A loop's sums that are only added up need no matching, and share one name.

That is right only if a rank has left out a term because its share adds nothing to it. Other branches are
refused, such as one on a loss's value, or one around a sum over all samples.
"""

import functools
import math
from collections import Counter
from collections.abc import Collection, Iterable
from typing import TypedDict

from paceline.executor.loss import counts, solution
from paceline.executor.loss.counts import Role
from paceline.executor.loss.formula import Formula
from paceline.executor.loss.local_loss import Loss
from paceline.executor.loss.recording.nodes import Call, Input, Leaf, NodeUse, SampleSum, node_of
from paceline.executor.loss.recording.recorder import RECORDER
from paceline.executor.loss.recording.sites import MEMORY, Key
from paceline.executor.loss.solution import Entry, Seeds, UnreadableLossError

Derivatives = dict[str, list[float] | None]  # By a leaf's name.

_EVERY_TERM = "Compute each term on all ranks, even from no samples, or test executor.sum(count)"


class RankTerms(TypedDict):
    """What a rank tells the others of its loss, as JSON. Leaves go by their names."""

    entries: dict[str, Entry]  # Also of the sums that it has computed but left out.
    terms: dict[str, str]  # The line of each sum that counts.
    inspected: list[str]  # The sums that it has left out after reading or comparing them.
    sums: int  # How many count. Several may share a name.
    calls: list[Key]
    structure: int
    has_gradient: bool
    samples: int | None


class BranchedLoss:
    """One rank's loss, with a name for each leaf and for each sum that it has computed but left out.

    Args:
        distinct: What `Formula.distinct_sums` gives on any rank.
    """

    def __init__(self, loss: Loss, distinct: Collection[Key]) -> None:
        self._loss = loss
        self._leaves = list(zip(_names(loss.formula.leaves, distinct), loss.formula.leaves, strict=True))
        used = {leaf.key for leaf in loss.formula.sums}
        unused = [node for key, node in RECORDER.latest.items() if key not in used and _is_still_known(node)]
        self._unused = dict(zip(_names(unused, distinct), unused, strict=True))

    def describe(self) -> RankTerms:
        """What `choose_rank` and `solve` need of each rank."""
        loss = self._loss
        entries = {name: loss.entry_of(node) for name, node in self._unused.items()}
        for (name, leaf), entry in zip(self._leaves, loss.report(), strict=True):
            entries[name] = solution.combine(leaf, [entries[name], entry]) if name in entries else entry
        effective = set(loss.formula.effective_sums())
        inspected = {leaf for node in RECORDER.inspected for leaf in Formula(NodeUse(node, None, False)).sums}
        return RankTerms(
            entries=entries,
            terms={name: str(leaf.site) for name, leaf in self._leaves if leaf in effective},
            inspected=[name for name, node in self._unused.items() if node in inspected and node.has_grad],
            sums=len(effective),
            calls=[node.key for node in loss.formula.nodes if isinstance(node, Call)],
            structure=loss.formula.structure,
            has_gradient=loss.root is not None,
            samples=loss.context.samples,
        )

    def solve(self, ranks: list[RankTerms]) -> tuple[float, Derivatives]:
        """On the rank that `choose_rank` gives: the joint loss, and its derivatives."""
        own = self.describe()
        for rank in ranks:
            self._refuse_branch_on_value(own, rank)
        joint = []
        names: list[str] = []
        for name, leaf in self._leaves:
            if name in names:  # The first leaf of this name has taken the whole total.
                joint.append([0.0] * solution.entry_length(leaf))
            else:
                entries = (self._entry_from(rank, name, leaf) for rank in ranks)
                joint.append(solution.combine(leaf, [entry for entry in entries if entry]))
            names.append(name)
        found = solution.solve(self._loss.formula, joint, is_of_one_batch=len(ranks) == 1)
        return found.value, dict(zip(names, found.derivatives, strict=True))

    def seeds(self, derivatives: Derivatives, has_solved: bool) -> Seeds:
        """This rank's seeds. Only the one that has solved the formula seeds its inputs."""
        known = [derivatives.get(name) if has_solved or isinstance(leaf, SampleSum) else None
                 for name, leaf in self._leaves]  # fmt: skip
        seeds = self._loss.seeds(known, of_inputs=1.0)
        for name, node in self._unused.items():
            if node.root and (values := derivatives.get(name)):
                seeds.append((node.root, solution.seed_of_sum(node, values)))
        return seeds

    def _refuse_branch_on_value(self, own: RankTerms, rank: RankTerms) -> None:
        """Refuse a rank's other formula, unless a sum that is empty there explains it."""
        if _empty_terms(rank, own["terms"]) - _empty_terms(own, own["terms"]):
            return
        lines = [line for name, line in own["terms"].items() if name in rank["inspected"]]
        has_same_terms = rank["terms"].keys() == own["terms"].keys() and rank["sums"] == own["sums"]
        if has_same_terms and rank["structure"] != own["structure"]:
            nodes = self._loss.formula.nodes
            calls = [node for node in nodes if isinstance(node, Call) and node.key not in rank["calls"]]
            lines = [str(node.site) for node in (*calls, nodes[-1])]
        if lines:
            raise UnreadableLossError(
                f"ranks take different branches at or after {lines[0]}, each by its own share. Decide by "
                "torch.where or clamp, which see the joint values"
            )

    @functools.cached_property
    def _roles(self) -> dict[Input, Role]:
        return self._loss.analyze().roles

    def _entry_from(self, rank: RankTerms, name: str, leaf: Leaf) -> Entry | None:
        """What a rank adds to one of this rank's leaves."""
        entry = rank["entries"].get(name)
        if isinstance(leaf, SampleSum):
            if entry and len(entry) != 1 + leaf.size:
                raise UnreadableLossError(f"the sum at {leaf.site} has another shape on each rank")
            return entry or self._entry_of_skipped(rank, leaf)
        assert isinstance(leaf, Input)
        if entry:  # In another formula a constant may differ, as the length of a list of terms does.
            is_constant = entry[0] in (Role.CONSTANT, Role.OF_PARAMETERS, Role.UNDECIDED)
            is_constant = is_constant or self._roles[leaf] is Role.CONSTANT
            return None if is_constant and rank["structure"] != self._loss.formula.structure else entry
        if first := self._count_of_first_turn(rank, leaf):
            return first
        if self._may_count_all_samples(leaf):
            raise UnreadableLossError(
                f"only some ranks reach {leaf.site}, whose count may be of all samples. {_EVERY_TERM}"
            )
        return None

    def _count_of_first_turn(self, rank: RankTerms, node: Input) -> Entry | None:
        """Another rank's entry for `len(x)`, in a loop over the samples that has fewer turns there."""
        first = next(
            (entry for name, entry in rank["entries"].items() if name.startswith(f"{node.key}:")), None
        )
        if not (first and rank["samples"] and self._may_count_all_samples(node)):
            return None
        per_sample = solution.entry_of_input(node, Role.COUNT)[2] / (self._loss.context.samples or 1)
        return first if math.isclose(first[2], per_sample * rank["samples"]) else None

    def _may_count_all_samples(self, node: Input) -> bool:
        """Whether a number may be a count such as `len(x)`, which would not be zero on the other ranks."""
        samples = self._loss.context.samples
        if not samples or solution.entry_of_input(node, Role.COUNT)[2] % samples:
            return False
        value = counts.value_of(node)
        if node.key in MEMORY.watched:
            is_equal_by_chance = value == samples and node.key in MEMORY.unlike_share_size
            return node.scaling is not None and not is_equal_by_chance
        is_count = self._roles[node] in (Role.COUNT, Role.LIKELY_COUNT)
        return is_count and value not in RECORDER.reads

    def _entry_of_skipped(self, rank: RankTerms, node: SampleSum) -> Entry | None:
        """A sum that a rank has skipped is zero there. A mean over all samples still counts that rank's."""
        samples = self._loss.context.samples
        is_watched = node.key in MEMORY.watched
        may_have_all_rows = is_watched or node.reduction.summed_shape[:1] == (samples,)
        if may_have_all_rows and not MEMORY.is_masked.get(node.key, True):
            raise UnreadableLossError(
                f"only some ranks reach {node.site}, to which every sample adds something. {_EVERY_TERM}"
            )
        is_of_one_sample = is_watched and node.key not in MEMORY.overloads  # Those need no matching.
        if node.position is None and _name(node, 0) in rank["entries"] and not is_of_one_sample:
            raise UnreadableLossError(
                f"ranks reach {node.site} unequally often, so its results do not match up. Give its loop an "
                "index, as with enumerate"
            )
        count = node.reduction.mean_over
        if not isinstance(count, int) or node.key in MEMORY.selected or not is_watched:
            return None
        if not samples or not rank["samples"]:
            raise UnreadableLossError(
                f"only some ranks reach {node.site}, and the shares' sizes are not known"
            )
        return [count / samples * rank["samples"], *[0.0] * node.size]


def choose_rank(ranks: list[RankTerms | None]) -> int:
    """The first rank whose loss has every rank's terms.

    Raises:
        UnreadableLossError: If there is none.
    """
    real = {index: rank for index, rank in enumerate(ranks) if rank}
    chosen = max(real, key=lambda index: _completeness(real[index]))
    for rank in real.values():
        for name, line in rank["terms"].items():
            if name not in real[chosen]["terms"]:
                raise UnreadableLossError(f"no rank has all of its terms: some skip {line}. {_EVERY_TERM}")
    return chosen


def _completeness(rank: RankTerms) -> tuple[int, ...]:
    return len(rank["terms"]), rank["has_gradient"], rank["sums"], -len(_empty_terms(rank, rank["terms"]))


def _empty_terms(rank: RankTerms, names: Iterable[str]) -> set[str]:
    """Those of these sums that a rank has computed, and found to be zero or not finite."""
    known = {name: rank["entries"][name][1:] for name in names if name in rank["entries"]}
    return {name for name, values in known.items() if not (any(values) and math.isfinite(sum(values)))}


def _names(leaves: Iterable[Leaf], distinct: Collection[Key]) -> list[str]:
    seen: Counter[tuple[Key, str | None]] = Counter()
    names = []
    for leaf in leaves:
        is_pooled = isinstance(leaf, SampleSum) and leaf.is_plain and leaf.key not in distinct
        names.append(str(leaf.key) if is_pooled else _name(leaf, seen[leaf.key, leaf.position]))
        seen[leaf.key, leaf.position] += 1
    return names


def _name(leaf: Leaf, repeats: int) -> str:
    """The name of a leaf that has this many before it with the same key and position."""
    return f"{leaf.key}:{leaf.position}:{repeats}"


def _is_still_known(node: SampleSum) -> bool:
    """Whether a sum's value, and its root if it has a gradient, can be had."""
    result = node.result()
    if result is not None and node_of(result) is node:
        node.keep(result)
    return node.has_values and (node.root is not None or not node.has_grad)
