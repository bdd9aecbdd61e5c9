"""The joint loss where all ranks have the same formula. Each solves it, from the same reports.

Until a watched step has seen a sum, it is only a guess that it runs over each rank's own samples. A sum that
is the same on all ranks corrects that guess: it is of parameters, of gathered rows, or of one batch that all
ranks have, and counts once.
"""

from paceline.executor.loss import solution
from paceline.executor.loss.local_loss import Loss
from paceline.executor.loss.recording.nodes import SampleSum
from paceline.executor.loss.recording.sites import MEMORY
from paceline.executor.loss.solution import Report, Seeds, UnreadableLossError


def solve(loss: Loss, reports: list[Report], is_real: bool) -> tuple[float, Seeds]:
    """The joint loss, and this rank's seeds.

    Args:
        reports: Those of the ranks whose losses count.
        is_real: Whether this rank is one of them.
    """
    formula = loss.formula
    ranks = len(reports)
    joint = list(map(solution.combine, formula.leaves, zip(*reports, strict=True)))
    repeated = _repeated_leaves(loss, reports) if ranks > 1 else []
    for index in repeated:
        joint[index] = reports[0][index]
    is_of_one_batch = ranks == 1 or len(repeated) == len(joint)
    value, derivatives = solution.solve(formula, joint, is_of_one_batch)
    for index in repeated:
        if isinstance(formula.leaves[index], SampleSum) and (found := derivatives[index]):
            derivatives[index] = [each / ranks for each in found]
    return value, loss.seeds(derivatives if is_real else [None] * len(joint), of_inputs=1 / ranks)


def _repeated_leaves(loss: Loss, reports: list[Report]) -> list[int]:
    """The indices of the leaves that every rank has a copy of, and no part."""
    is_in_loop = bool(loss.context.sizes)
    is_verified = loss.is_verified
    if is_in_loop and is_verified:
        return []
    leaves = loss.formula.leaves
    equal_sums = []
    for index, (leaf, entry) in enumerate(zip(leaves, reports[0], strict=True)):
        is_equal = all(report[index] == entry for report in reports)
        if isinstance(leaf, SampleSum) and leaf.root and is_equal and any(entry[1:]):
            equal_sums.append(index)
    if equal_sums and reports.count(reports[0]) == len(reports):  # All ranks have the same batch.
        return list(range(len(leaves)))
    if is_in_loop:
        return [index for index in equal_sums if leaves[index].key not in MEMORY.watched]
    if loss.analyze().degree and not is_verified:
        raise UnreadableLossError(
            f"the loss at {loss.formula.root.node.site} is no mean, and outside a loop over "
            "executor.batches it is not known which of its sums run over samples. Use such a loop, with "
            'sharded=True for each rank\'s own data, or gradient_scale="sum" for a loss that is a sum'
        )
    return []
