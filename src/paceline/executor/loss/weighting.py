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
from typing import NamedTuple

from paceline._torch.training import subclasses
from paceline.collectives.group import Group
from paceline.collectives.objects import gather_json
from paceline.errors import PacelineError
from paceline.executor.loss import branches, same_formula
from paceline.executor.loss.accumulation import Accumulation, OutOfProportionError
from paceline.executor.loss.exchange import NO_FORMULA, Announced, Column, Columns, LossExchange
from paceline.executor.loss.local_loss import NO_GRADIENT, Loss
from paceline.executor.loss.recording import thresholds
from paceline.executor.loss.recording.kernels import KERNELS
from paceline.executor.loss.recording.recorder import RECORDER
from paceline.executor.loss.recording.sites import MEMORY
from paceline.executor.loss.recording.thresholds import Threshold
from paceline.executor.loss.solution import Report, Seeds, UnreadableLossError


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
        self._exchange = LossExchange(group, summaries)
        self.reset()

    def reset(self) -> None:
        """Begin the next step."""
        self.is_accumulating = False
        self._accumulation = Accumulation()
        self._last_seeds: Seeds | None = None  # If the last loss has been added to the accumulation.
        self._report: Report = []  # That of the last loss, if it has been attached.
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
        if max(announced.structures) == NO_FORMULA:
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

    def _announce(self, loss: Loss | None, summaries: Sequence[float]) -> tuple[Announced, Columns]:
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
                has_details = has_details or not self._attach_report(loss)
            elif not loss.is_filler:
                count += loss.count
        digests = (formula.structure, formula.sites) if formula else (NO_FORMULA, 0)
        flags = (self.is_accumulating, self._had_filler, has_details)
        return self._exchange.announce((count, *digests, is_real, weight, *flags, *summaries))

    def _attach_report(self, loss: Loss) -> bool:
        """Have a loss's report travel in the first exchange. Returns False if the loss has a problem."""
        if loss.find_problem():
            return False
        with subclasses.dispatch_disabled(), RECORDER.nested():
            self._report = loss.report()
        self._exchange.attach(self._report)
        return True

    def _weigh_means(self, loss: Loss | None, counts: Column, last_count: float | None = None) -> LossWeights:
        """All losses are means. `last_count` takes the place of the last one's own count."""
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

    def _weigh_any(self, loss: Loss | None, announced: Announced, problem: str | None) -> LossWeights:
        """The general case. A loss that cannot be solved is taken for a mean if its weight is stated."""
        real = [rank for rank, is_real in enumerate(announced.is_real) if is_real]
        try:
            if problem:
                raise UnreadableLossError(problem)
            if all(announced.structures[rank] == NO_FORMULA for rank in real):
                return self._weigh_means(loss, announced.counts)
            if any(announced.is_accumulating):
                return self._weigh_accumulated(loss)
            assert loss is not None
            if len(set(zip(announced.structures, announced.sites, strict=True))) > 1:
                return self._weigh_branches(loss, self._group.rank in real)
            return self._weigh_formula(loss, real, is_attached=not any(announced.has_details))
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

    def _weigh_formula(self, loss: Loss, real: list[int], is_attached: bool) -> LossWeights:
        """All ranks have the same formula. Where details have been shared, its report may have changed."""
        if loss.root is None:
            raise ValueError(NO_GRADIENT)
        own = self._report if is_attached else loss.report()
        reports = self._exchange.gather_reports(own, real, is_attached)
        value, seeds = same_formula.solve(loss, reports, self._group.rank in real)
        return LossWeights(seeds, 0.0, value if self._group.rank == real[0] else 0.0)

    def _weigh_branches(self, loss: Loss, is_real: bool) -> LossWeights:
        """Ranks have different formulas, and the one with all terms solves its own."""
        distinct = gather_json(self._group, loss.formula.distinct_sums())
        branched = branches.BranchedLoss(loss, set(itertools.chain(*distinct)))
        ranks = gather_json(self._group, branched.describe() if is_real else None)
        chosen = branches.choose_rank(ranks)
        if not ranks[chosen]["has_gradient"]:
            raise ValueError(NO_GRADIENT)
        value, derivatives = self._exchange.on_rank(chosen, lambda: branched.solve(list(filter(None, ranks))))
        has_solved = self._group.rank == chosen
        seeds = branched.seeds(derivatives if is_real else {}, has_solved)
        return LossWeights(seeds, 0.0, value if has_solved else 0.0)

    def _weigh_accumulated(self, loss: Loss | None) -> LossWeights:
        """Some rank has accumulated a formula, and all need the one number that scales their gradients."""
        if loss and self._last_seeds is None:
            self._accumulate_last(loss)
        described = gather_json(self._group, (self._refusal, self._accumulation.to_json()))
        if refusal := _first(refusal for refusal, _ in described):
            raise PacelineError(refusal)
        ranks = [rank for _, rank in described]
        chosen = next(index for index, rank in enumerate(ranks) if rank["structure"] is not None)
        value, scales = self._exchange.on_rank(chosen, lambda: self._accumulation.find_scales(ranks))
        scale = scales[self._group.rank]
        return LossWeights(
            _scaled(self._last_seeds or [], scale), scale, value if self._group.rank == chosen else 0.0
        )


def _first(texts: Iterable[str | None]) -> str | None:
    return next(filter(None, texts), None)


def _scaled(seeds: Seeds, factor: float) -> Seeds:
    return seeds if factor == 1 else [(root, [value * factor for value in values]) for root, values in seeds]
