"""Micro-batches, whose backward passes run before the step's totals are known.

Their gradients can still be scaled by one number afterwards. So each pass is seeded in the right *direction*.
For a mean that is its count, and the scale is 1 over the joint count. For a formula it is the derivatives by
its sums, up to a factor. The step then checks that the joint derivatives have that direction too.
"""

import math
from typing import Any

from paceline.errors import PacelineError
from paceline.executor.loss import solution
from paceline.executor.loss.formula import Formula
from paceline.executor.loss.local_loss import Loss
from paceline.executor.loss.recording.nodes import Input, SampleSum
from paceline.executor.loss.solution import Report, Seeds, Solution, UnreadableLossError

_TOLERANCE = 1e-4


class OutOfProportionError(PacelineError):
    """One factor cannot make the accumulated gradients those of the joint loss."""

    def __init__(self, line: object) -> None:
        super().__init__(
            f"accumulate cannot weight the loss at {line} exactly: its terms have other factors, or counts "
            "in other proportions, in some micro-batches or on some ranks. Use step alone on larger batches. "
            "Or call executor.backward(loss / micro_batches) for each, and then optimizer.step(), which is "
            "how one process accumulates."
        )


class Accumulation:
    """The micro-batches that this rank has added to the step under way.

    Attributes:
        count: For means, the sum of their counts.
        weighted_loss: For means, the sum of each one times its count.
        formula: For other losses, that of the last. All have the same structure.
    """

    def __init__(self) -> None:
        self.count = 0.0
        self.weighted_loss = 0.0
        self.formula: Formula | None = None
        self._report: Report = []
        self._direction: list[float] = []
        self._input_gradients: list[float] = []  # For each input with a gradient, the sum of its seeds.

    def add(self, loss: Loss) -> Seeds:
        """Count a micro-batch, and return its seeds.

        Raises:
            OutOfProportionError, UnreadableLossError: It cannot be weighted together with the earlier ones.
        """
        if loss.count is None:
            return self._add_formula(loss)
        if loss.count:
            if self.formula:
                raise OutOfProportionError(self.formula.root.node.site)
            self.count += loss.count
            self.weighted_loss += loss.count * loss.value
        return loss.seeds_of_mean(loss.count)

    def to_json(self) -> dict[str, Any]:
        """What `find_scales` needs of each rank."""
        return {
            "count": self.count,
            "structure": self.formula and self.formula.structure,
            "report": self._report,
            "direction": self._direction,
            "input_gradients": self._input_gradients,
        }

    def find_scales(self, ranks: list[dict[str, Any]]) -> tuple[float, list[float]]:
        """The joint loss, and what each rank multiplies its gradients by. This rank must have a formula."""
        formula = self.formula
        assert formula is not None
        error = OutOfProportionError(formula.root.node.site)
        if any(rank["count"] or rank["structure"] not in (None, formula.structure) for rank in ranks):
            raise error
        entries = zip(*(rank["report"] for rank in ranks if rank["report"]), strict=True)
        joint = solution.solve(formula, list(map(solution.combine, formula.leaves, entries)))
        of_sums, of_inputs = _split(formula, joint)
        scales = [_scale_between(rank["direction"], of_sums) for rank in ranks]
        seeded = [0.0] * len(of_inputs)
        for rank, scale in zip(ranks, scales, strict=True):
            if rank["direction"] and not _are_close(formula, [scale * x for x in rank["direction"]], of_sums):
                raise error
            for index, gradient in enumerate(rank["input_gradients"]):
                seeded[index] += scale * gradient
        if any(of_sums) and not _are_close(formula, seeded, of_inputs):
            raise error
        return joint.value, scales

    def _add_formula(self, loss: Loss) -> Seeds:
        formula = loss.formula
        problem = loss.find_problem()
        if problem or not any(leaf.root for leaf in formula.sums):
            raise UnreadableLossError(problem or f"the loss at {formula.root.node.site} has no recorded sum")
        if self.count or (self.formula and self.formula.structure != formula.structure):
            raise OutOfProportionError(formula.root.node.site)
        report = loss.report()
        own = solution.solve(formula, report, is_of_one_batch=True)
        of_sums, of_inputs = _split(formula, own)
        direction = self._choose_direction(formula, report, of_sums)
        scale = _scale_between(direction, of_sums)
        if scale and not _are_close(formula, [scale * each for each in direction], of_sums):
            raise OutOfProportionError(formula.root.node.site)

        part = 1 / scale if scale else 0.0
        for index, leaf in enumerate(formula.leaves):
            if isinstance(leaf, Input) and leaf.root and leaf.size == 1 and loss.is_verified:
                report[index] = solution.entry_of_average(leaf, abs(part))
        if self.formula:
            report = list(map(solution.combine, formula.leaves, zip(self._report, report, strict=True)))
        earlier = self._input_gradients or [0.0] * len(of_inputs)
        self._input_gradients = [old + new * part for old, new in zip(earlier, of_inputs, strict=True)]
        self.formula = formula
        self._report = report
        self._direction = direction
        return loss.seeds(_with_direction(formula, own, direction, bool(scale)), part)

    def _choose_direction(self, formula: Formula, report: Report, derivatives: list[float]) -> list[float]:
        """That of the first micro-batch which has any. One with a count of zero has no derivatives."""
        if self._direction:
            return self._direction
        if any(derivatives):
            largest = max(derivatives, key=abs)
            return [each / largest for each in derivatives]
        pairs = zip(formula.leaves, report, strict=True)
        has_values = any(any(entry[1:]) for leaf, entry in pairs if isinstance(leaf, SampleSum) and leaf.root)
        return [1.0] * len(derivatives) if has_values else []


def _split(formula: Formula, found: Solution) -> tuple[list[float], list[float]]:
    """The finite derivatives by the sums' values, and a checksum of those by each input."""
    of_sums: list[float] = []
    of_inputs: list[float] = []
    for leaf, derivatives in zip(formula.leaves, found.derivatives, strict=True):
        if leaf.root:
            finite = [each if math.isfinite(each) else 0.0 for each in derivatives or [0.0] * leaf.size]
            if isinstance(leaf, SampleSum):
                of_sums += finite
            else:
                of_inputs.append(sum(finite))
    return of_sums, of_inputs


def _with_direction(
    formula: Formula, own: Solution, direction: list[float], seeds_inputs: bool
) -> list[list[float] | None]:
    """The derivatives of a micro-batch's own solution, with `direction` for those by its sums."""
    remaining = iter(direction)
    derivatives: list[list[float] | None] = []
    for leaf, found in zip(formula.leaves, own.derivatives, strict=True):
        if isinstance(leaf, SampleSum) and leaf.root:
            derivatives.append([next(remaining, 0.0) for _ in range(leaf.size)])
        else:
            derivatives.append(found if seeds_inputs else None)
    return derivatives


def _scale_between(direction: list[float], derivatives: list[float]) -> float:
    """What a direction, whose largest value is 1, is multiplied by to come closest to the derivatives."""
    return derivatives[direction.index(1.0)] if direction else 0.0


def _are_close(formula: Formula, found: list[float], expected: list[float]) -> bool:
    is_half_width = any(leaf.root and leaf.is_half_width for leaf in formula.leaves)
    tolerance = solution.TOLERANCE_OF_HALF_WIDTH if is_half_width else _TOLERANCE
    pairs = zip(found, expected, strict=True)
    return all(
        math.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance**2 * max(map(abs, expected)))
        for a, b in pairs
    )
