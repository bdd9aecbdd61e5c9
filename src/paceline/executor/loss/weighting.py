"""The exchanges at the start of a step, which give each rank the seeds of its backward pass.

Most losses are one mean over a *count*, such as samples or tokens. If a rank's count is n, and all counts add
up to N, its seed is n / N. With `accumulate`, each micro-batch is seeded with its n, and `Step` multiplies
the accumulated gradients by 1 / N. Any other loss is solved as a formula, on every rank.

That takes one exchange, or two for a formula of many sums. Watched steps, accumulated formulas, ranks with
different formulas, and errors take several more.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from paceline._torch.training import subclasses
from paceline.collectives.group import Group
from paceline.collectives.objects import gather_json
from paceline.errors import PacelineError
from paceline.executor.loss import branches, solution
from paceline.executor.loss.accumulation import Accumulation, OutOfProportionError
from paceline.executor.loss.local_loss import NO_GRADIENT, Loss
from paceline.executor.loss.recording import thresholds
from paceline.executor.loss.recording.kernels import KERNELS
from paceline.executor.loss.recording.nodes import SampleSum
from paceline.executor.loss.recording.recorder import RECORDER
from paceline.executor.loss.recording.sites import MEMORY
from paceline.executor.loss.recording.thresholds import Threshold
from paceline.executor.loss.solution import Report, Seeds, UnreadableLossError

Column = tuple[float, ...]  # Every rank's value of one field.
Columns = list[Column]

_MAX_INLINE = 20  # Numbers of a report that travel in the first exchange.
_NO_FORMULA = -1


class _Announced(NamedTuple):
    """What ranks tell each other first. The caller's summaries and the start of a report follow."""

    counts: Column  # For means, the sum of a rank's counts.
    structures: Column  # Of other losses' formulas, or `_NO_FORMULA`.
    sites: Column
    is_real: Column  # Whether the rank has a loss that counts.
    stated_weights: Column  # NaN where there is none.
    is_accumulating: Column
    had_filler: Column
    has_details: Column  # Whether its step is watched, or has a problem.


_FIELDS = len(_Announced._fields)


class LossWeights(NamedTuple):
    """How this rank's losses enter the joint loss, which is the sum of the ranks' parts.

    This rank's part is `known_part`, plus its last loss times `last_weight`.
    """

    seeds: Seeds  # Of the last loss.
    accumulated_scale: float  # Multiplies the accumulated gradients.
    known_part: float
    last_weight: float = 0.0
    is_empty: bool = False  # Whether no rank counted anything.
    buffer_source: int = 0  # The first rank whose buffers have seen no filler.


class LossNormalizer:
    """The losses of the step under way. Accumulating needs no other rank: they may differ in how often.

    Args:
        is_sum: Whether the ranks' means are added up, and not averaged.
        summaries: How many numbers of the caller's travel with the counts, which saves it an exchange.

    Attributes:
        is_accumulating: Whether a micro-batch has been accumulated since the last `reset`.
    """

    def __init__(self, group: Group, is_sum: bool, summaries: int) -> None:
        self._group = group
        self._is_sum = is_sum
        self._report_start = _FIELDS + summaries
        self._own = torch.zeros(self._report_start + _MAX_INLINE, dtype=torch.float64)
        self._own_array = self._own.numpy()
        self._all = self._own.repeat(group.size, 1)
        self._all_array = self._all.numpy()
        self.reset()

    def reset(self) -> None:
        """Begin the next step."""
        self.is_accumulating = False
        self._accumulation = Accumulation()
        self._last_seeds: Seeds | None = None  # If the last loss has been added to the accumulation.
        self._had_filler = False
        self._is_watched = False
        self._assumes_equal_shares = False
        self._refusal: str | None = None
        self._thresholds: list[Threshold] = []

    def accumulate(self, loss: Loss) -> Seeds:
        """Count a micro-batch, and return its seeds."""
        with subclasses.dispatch_disabled(), RECORDER.nested():
            seeds = self._accumulation.add(loss) if not loss.violation else []
        self._note(loss)
        self.is_accumulating = True
        return seeds

    def refuse(self, refusal: str | None) -> None:
        """Have all ranks raise this at the next exchange. None does nothing."""
        self._refusal = self._refusal or refusal

    def compute_weights(
        self, loss: Loss | None, summaries: Sequence[float], check: Callable[[Columns], None]
    ) -> LossWeights:
        """Compute this rank's weights from all ranks' losses. All ranks call it, and raise alike.

        Args:
            loss: The step's last loss, or None if all were accumulated.
            summaries: Numbers of the caller's.
            check: Is given every rank's summaries, before the losses are solved.
        """
        if loss:
            self._note(loss)
        if loss and self.is_accumulating and (loss.count is None or self._accumulation.formula):
            self._accumulate_last(loss)
        announced, all_summaries = self._announce(loss, summaries)
        problem = self._share_details(loss) if any(announced.has_details) else None
        check(all_summaries)
        if max(announced.structures) == _NO_FORMULA:
            weights = self._weigh_means(loss, announced.counts)
        else:
            with subclasses.dispatch_disabled(), RECORDER.nested():
                weights = self._weigh_any(loss, announced, problem)
        if any(announced.had_filler):
            return weights._replace(buffer_source=announced.had_filler.index(min(announced.had_filler)))
        return weights

    def _note(self, loss: Loss) -> None:
        self._had_filler |= loss.has_filler
        self._is_watched |= loss.is_watched
        self._assumes_equal_shares |= loss.assumes_equal_shares
        self.refuse(loss.violation)
        if RECORDER.thresholds and not loss.is_filler and loss.operand:
            self._thresholds += RECORDER.thresholds.values()

    def _accumulate_last(self, loss: Loss) -> None:
        """Seed the last loss as a micro-batch. An error waits until all ranks can raise it."""
        try:
            with subclasses.dispatch_disabled(), RECORDER.nested():
                self._last_seeds = (
                    [] if loss.is_filler and loss.count is None else self._accumulation.add(loss)
                )
        except (OutOfProportionError, UnreadableLossError) as error:
            self._last_seeds = []
            self.refuse(str(error))

    def _announce(self, loss: Loss | None, summaries: Sequence[float]) -> tuple[_Announced, Columns]:
        """The step's first exchange."""
        count = self._accumulation.count
        formula = self._accumulation.formula
        is_real = bool(count or formula)
        has_details = self._is_watched or self._refusal is not None
        if self._thresholds and self._group.size > 1:
            has_details = has_details or any(threshold.may_flip for threshold in self._thresholds)
        weight = math.nan
        if loss and self._last_seeds is None:
            is_real = is_real or not (loss.is_filler or loss.weight == 0)
            weight = math.nan if loss.weight is None else loss.weight
            if loss.count is None:
                formula = loss.formula
                has_details = has_details or not self._write_inline(loss)
            elif not loss.is_filler:
                count += loss.count
        digests = (formula.structure, formula.sites) if formula else (_NO_FORMULA, 0)
        flags = (self.is_accumulating, self._had_filler, has_details)
        self._own_array[: self._report_start] = (count, *digests, is_real, weight, *flags, *summaries)
        self._group.exchange("the start of a step", self._all, self._own)
        columns = list(zip(*self._all_array[:, : self._report_start].tolist(), strict=True))
        return _Announced(*columns[:_FIELDS]), columns[_FIELDS:]

    def _write_inline(self, loss: Loss) -> bool:
        """Put a short report into the first exchange. Returns False if the loss has a problem."""
        if loss.find_problem():
            return False
        if _report_length(loss) <= _MAX_INLINE:
            with subclasses.dispatch_disabled(), RECORDER.nested():
                numbers = [number for entry in loss.report() for number in entry]
            self._own_array[self._report_start : self._report_start + len(numbers)] = numbers
        return True

    def _weigh_means(self, loss: Loss | None, counts: Column, last_count: float | None = None) -> LossWeights:
        if self._assumes_equal_shares and len(set(counts)) == 1:
            raise PacelineError(
                "weight= is the size of an equal share on every rank, but ranks have shares by length, which "
                'differ in size. Pass weight="samples", or cost=False to executor.batches.'
            )
        total = 1.0 if self._is_sum else sum(counts)
        scale = 1 / total if total else 0.0
        weight = 0.0
        if loss and not loss.is_filler and total:
            weight = (last_count or loss.count or 0.0) / total
        seeds = loss.seeds_of_mean(weight) if loss else []
        return LossWeights(seeds, scale, self._accumulation.weighted_loss * scale, weight, not any(counts))

    def _weigh_any(self, loss: Loss | None, announced: _Announced, problem: str | None) -> LossWeights:
        """The general case. A loss that cannot be solved is taken for a mean if its weight is stated."""
        real = [rank for rank, is_real in enumerate(announced.is_real) if is_real]
        try:
            if problem:
                raise UnreadableLossError(problem)
            if all(announced.structures[rank] == _NO_FORMULA for rank in real):
                return self._weigh_means(loss, announced.counts)
            if any(announced.is_accumulating):
                return self._weigh_accumulated(loss)
            assert loss is not None
            if len(set(zip(announced.structures, announced.sites, strict=True))) > 1:
                return self._weigh_branches(loss, self._group.rank in real)
            return self._weigh_formula(loss, real, has_inline=not any(announced.has_details))
        except UnreadableLossError:
            stated = [weight if rank in real else 0.0 for rank, weight in enumerate(announced.stated_weights)]
            if any(announced.is_accumulating) or any(map(math.isnan, stated)):
                raise
            return self._weigh_means(loss, tuple(stated), stated[self._group.rank])

    def _share_details(self, loss: Loss | None) -> str | None:
        """Pool what watched steps have learned, and raise any rank's refusal. Returns any loss's problem."""
        is_solved = loss and loss.count is None and self._last_seeds is None and not loss.is_filler
        problem = loss.find_problem() if loss and is_solved else None
        compared = [threshold.to_json() for threshold in self._thresholds if self._group.size > 1]
        ranks = gather_json(self._group, (self._refusal, problem, compared, MEMORY.to_json()))
        refusals, problems, comparisons, memories = zip(*ranks, strict=True)
        for memory in memories:
            MEMORY.merge(memory)
        KERNELS.wrap_learned()
        if refusal := _first(refusals) or thresholds.find_refusal(list(itertools.chain(*comparisons))):
            raise PacelineError(refusal)
        return _first(problems)

    def _weigh_formula(self, loss: Loss, real: list[int], has_inline: bool) -> LossWeights:
        """All ranks have the same formula, and each solves it."""
        if loss.root is None:
            raise ValueError(NO_GRADIENT)
        formula = loss.formula
        reports = self._gather_reports(loss, real, has_inline)
        copies = 1
        if len(reports) > 1 and not loss.context.sizes:
            copies = self._count_copies(loss, reports)
        elif len(reports) > 1 and not loss.is_verified and _have_same_sums(loss, reports):
            copies = len(reports)
        reports = reports[: len(reports) // copies]
        joint = list(map(solution.combine, formula.leaves, zip(*reports, strict=True)))
        found = solution.solve(formula, joint, is_of_one_batch=len(real) == copies)
        is_real = self._group.rank in real
        seeds = loss.seeds(found.derivatives if is_real else [None] * len(joint), copies / len(real))
        value = found.value if self._group.rank == real[0] else 0.0
        return LossWeights(_scaled(seeds, 1 / copies), 0.0, value)

    def _count_copies(self, loss: Loss, reports: list[Report]) -> int:
        """Outside a loop over `batches`: how many ranks have the very same batch, which is all or one."""
        if _have_same_sums(loss, reports):
            return len(reports)
        if loss.analyze().degree and not loss.is_verified:
            raise UnreadableLossError(
                f"the loss at {loss.formula.root.node.site} is no mean, and outside a loop over "
                "executor.batches it is not known which of its sums run over samples. Use such a loop, with "
                'sharded=True for each rank\'s own data, or gradient_scale="sum" for a loss that is a sum'
            )
        return 1

    def _gather_reports(self, loss: Loss, real: list[int], has_inline: bool) -> list[Report]:
        """The real ranks' reports, from the first exchange if they are in it."""
        length = _report_length(loss)
        if has_inline and length <= _MAX_INLINE:
            rows = self._all_array[:, self._report_start : self._report_start + length].tolist()
        else:
            own = self._own.new_tensor([number for entry in loss.report() for number in entry])
            gathered = own.new_empty(self._group.size, length)
            self._group.exchange("the sums of a loss", gathered, own)
            rows = gathered.tolist()
        reports: list[Report] = [[] for _ in real]
        start = 0
        for leaf in loss.formula.leaves:
            end = start + solution.entry_length(leaf)
            for report, rank in zip(reports, real, strict=True):
                report.append(rows[rank][start:end])
            start = end
        return reports

    def _weigh_branches(self, loss: Loss, is_real: bool) -> LossWeights:
        branched = branches.BranchedLoss(loss)
        ranks = gather_json(self._group, branched.describe() if is_real else None)
        chosen = branches.choose_rank(ranks)
        if not ranks[chosen]["has_gradient"]:
            raise ValueError(NO_GRADIENT)
        value, derivatives = self._on_rank(chosen, lambda: branched.solve(list(filter(None, ranks))))
        has_solved = self._group.rank == chosen
        seeds = branched.seeds(derivatives if is_real else {}, has_solved)
        return LossWeights(seeds, 0.0, value if has_solved else 0.0)

    def _weigh_accumulated(self, loss: Loss | None) -> LossWeights:
        if loss and self._last_seeds is None:
            self._accumulate_last(loss)
        described = gather_json(self._group, (self._refusal, self._accumulation.to_json()))
        if refusal := _first(refusal for refusal, _ in described):
            raise PacelineError(refusal)
        ranks = [rank for _, rank in described]
        chosen = next(index for index, rank in enumerate(ranks) if rank["structure"] is not None)
        value, scales = self._on_rank(chosen, lambda: self._accumulation.find_scales(ranks))
        scale = scales[self._group.rank]
        return LossWeights(
            _scaled(self._last_seeds or [], scale), scale, value if self._group.rank == chosen else 0.0
        )

    def _on_rank(self, rank: int, solve: Callable[[], Any]) -> Any:
        """Call `solve` on one rank, and return its result or raise its error on all."""
        outcome = None
        if self._group.rank == rank:
            try:
                outcome = {"result": solve()}
            except UnreadableLossError as error:
                outcome = {"unreadable": error.reason}
            except OutOfProportionError as error:
                outcome = {"refusal": str(error)}
        outcome = gather_json(self._group, outcome)[rank]
        if "unreadable" in outcome:
            raise UnreadableLossError(outcome["unreadable"])
        if "refusal" in outcome:
            raise PacelineError(outcome["refusal"])
        return outcome["result"]


def _first(texts: Iterable[str | None]) -> str | None:
    return next(filter(None, texts), None)


def _report_length(loss: Loss) -> int:
    return sum(map(solution.entry_length, loss.formula.leaves))


def _have_same_sums(loss: Loss, reports: list[Report]) -> bool:
    """Whether all ranks have the same report, with a sum that is not zero, and so the same batch."""
    pairs = zip(loss.formula.leaves, reports[0], strict=True)
    has_sum = any(isinstance(leaf, SampleSum) and leaf.root and any(entry[1:]) for leaf, entry in pairs)
    return has_sum and reports.count(reports[0]) == len(reports)


def _scaled(seeds: Seeds, factor: float) -> Seeds:
    return seeds if factor == 1 else [(root, [value * factor for value in values]) for root, values in seeds]
