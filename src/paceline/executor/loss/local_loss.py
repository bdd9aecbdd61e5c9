"""One rank's loss: what it reports to the others, and its backward pass."""

import functools
import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

from torch import Tensor

from paceline import gpu
from paceline._torch.training import autograd, subclasses
from paceline.errors import PacelineError
from paceline.executor.config import ExecutorConfig
from paceline.executor.data import attribution, batch_context
from paceline.executor.data.share import ShareContext
from paceline.executor.gather import GATHER_ADVICE
from paceline.executor.loss import counts, solution
from paceline.executor.loss.counts import Role
from paceline.executor.loss.formula import Formula
from paceline.executor.loss.recording.nodes import Input, Leaf, NodeUse, Reduction, Root, SampleSum
from paceline.executor.loss.recording.recorder import RECORDER
from paceline.executor.loss.recording.sites import MEMORY, current_site
from paceline.executor.loss.solution import Entry, Report, Seeds

Weight = float | Tensor | str | None

NO_GRADIENT = "The loss has no gradient: was it computed under torch.no_grad(), or detached?"
_MIXED_FILLER = (
    "This loss is from several batches, as of two loops over executor.batches, and in only some of them a "
    "rank has a filler, which must not count. Build the loss from means or sums that are each of one batch, "
    "and pass no weight. Or give each loader drop_last=True, and at least as many samples in a batch as "
    "there are ranks."
)


class Loss:
    """This rank's loss: a mean over a known count, or else a formula of sums over samples.

    Args:
        weight: What the loss is a mean over, if the program states it: a count, or "samples".
        is_alone: Whether it makes a step by itself, with no other rank and no other micro-batch.
        is_micro_batch: Whether it is one of several that this rank accumulates.
        scale: Multiplies the backward pass's seeds, as a `GradScaler` does.

    Attributes:
        context: That of the share which the loss was computed from.
        is_filler: Whether it counts for nothing.
        has_filler: Whether any of it is from a filler.
        weight: The stated count, or None.
        count: What it is a mean over. None if it is no mean, and so needs its `formula`.
        is_watched: Whether it comes from a watched step.
        violation: Why that step cannot give one process's result, if it cannot.
    """

    def __init__(
        self,
        tensor: Tensor,
        weight: Weight,
        config: ExecutorConfig,
        is_alone: bool,
        is_micro_batch: bool,
        scale: Callable[..., Any] | None = None,
    ) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"The loss must be a tensor, not {type(tensor).__name__}.")
        self._tensor = tensor  # It keeps the graph alive.
        self._scale = scale
        self.is_watched = RECORDER.watcher is not None
        self.violation: str | None = None
        with subclasses.dispatch_disabled():
            if tensor.numel() != 1:
                raise ValueError(f"The loss must be one number, but has shape {list(tensor.shape)}.")
            self._read_context(weight, config)
            self.root = Root.of(tensor)
            self._read = gpu.read_later(tensor) if gpu.holds(tensor) else partial(float, tensor.item())
            self.operand = RECORDER.operand_of(tensor) if config.exact else None
            if self.is_watched and self.recorded:
                counts.note_watched(self.recorded)
            self.count = self._find_count(config, is_alone, is_micro_batch)
        if self.count is not None and self._has_mixed_fillers:
            raise PacelineError(_MIXED_FILLER)
        if self.count and self.root is None:
            raise ValueError(NO_GRADIENT)

    @property
    def value(self) -> float:
        """The loss. On a GPU this waits for the forward pass, so read it once the backward is launched."""
        return self._read()

    @functools.cached_property
    def recorded(self) -> Formula | None:
        """The loss as the program has computed it. None under `exact=False`."""
        return None if self.operand is None else Formula(self.operand)

    @functools.cached_property
    def formula(self) -> Formula:
        """`recorded`, or a single mean if the count is stated."""
        if self.recorded and self.needs_record:
            return self.recorded
        with subclasses.dispatch_disabled():
            mean = SampleSum(current_site(), 0, self._tensor, True, Reduction(self.count))
            mean.keep(self._tensor)
        return Formula(NodeUse(mean, None, True))

    def analyze(self) -> counts.Analysis:
        """The roles of the recorded inputs."""
        assert self.recorded is not None
        return counts.analyze(self.recorded, self.context, RECORDER.reads)

    @property
    def is_verified(self) -> bool:
        """Whether a watched step has seen all that the loss is made of."""
        if self.operand and isinstance(self.operand.node, SampleSum):
            return self.operand.node.key in MEMORY.watched
        return self.recorded is not None and all(leaf.key in MEMORY.watched for leaf in self.recorded.leaves)

    @property
    def needs_record(self) -> bool:
        """Whether its weights follow from the record."""
        return self.count is None or self._is_recorded_mean

    def find_problem(self) -> str | None:
        """Why the formula cannot be evaluated on the ranks' totals, as far as this rank can tell alone."""
        for leaf in self.formula.leaves:
            if not isinstance(leaf, Input):
                continue
            if leaf.is_share_dependent:
                return (
                    f"{leaf.site} uses a value of this rank's samples that is not known as a sum over them. "
                    "To scale a function of parameters by the batch's size, use executor.batch_size"
                )
            scaling = leaf.scaling
            if scaling and (scaling.degree is None or abs(scaling.offset) > 1):
                return f"{leaf.site} uses a number that depends on this rank's share, and is no count"
        return None

    def report(self) -> Report:
        """An entry for each leaf of the formula."""
        entries = []
        roles = self.analyze().roles if len(self.formula.leaves) > len(self.formula.sums) else {}
        for leaf in self.formula.leaves:
            if isinstance(leaf, SampleSum):
                entries.append(self.entry_of(leaf))
                continue
            assert isinstance(leaf, Input)
            role = roles[leaf]
            if self._has_mixed_fillers and role in (Role.COUNT, Role.LIKELY_COUNT):
                raise PacelineError(_MIXED_FILLER)
            entries.append(solution.entry_of_input(leaf, role))
        return entries

    def entry_of(self, node: SampleSum) -> Entry:
        """A sum's entry, which for that of a filler adds nothing."""
        return [0.0] * (1 + node.size) if self._is_of_filler(node) else solution.entry_of_sum(node)

    def seeds(self, derivatives: list[list[float] | None], of_inputs: float) -> Seeds:
        """The seeds for a solution's derivatives. Every leaf gets one, since its pass may hold collectives.

        Args:
            of_inputs: This rank's part of the gradient of inputs that all ranks compute alike.
        """
        seeds = []
        for leaf, values in zip(self.formula.leaves, derivatives, strict=True):
            if leaf.root is None:
                continue
            leaf.has_run_hooks = True
            if values is None or (isinstance(leaf, SampleSum) and self._is_of_filler(leaf)):
                seeds.append((leaf.root, [0.0] * leaf.size))
            elif isinstance(leaf, SampleSum):
                seeds.append((leaf.root, solution.seed_of_sum(leaf, values)))
            else:
                seeds.append((leaf.root, [value * of_inputs for value in values]))
        return seeds

    def seeds_of_mean(self, weight: float) -> Seeds:
        """The seeds that multiply the whole loss by a number."""
        return [(self.root, [weight])] if self.root else []

    def contributes(self, everyone_is_empty: bool = False) -> bool:
        """Whether this rank's gradients count. If not they are dropped: a zero seed clears no NaN."""
        if self.is_filler:
            return False
        if self.count != 0:
            return True
        seeds_safely = self._is_recorded_mean or math.isfinite(self.value)
        return seeds_safely and (everyone_is_empty or batch_context.has_cross_rank_grad())

    def backward(self, seeds: Seeds) -> None:
        """Run the backward pass."""
        if not seeds:
            return
        gradients = [root.gradient(values) for root, values in seeds]
        if self._scale:
            gradients = [self._scale(gradient).to(gradient.dtype) for gradient in gradients]
        autograd.run_backward([root.edge for root, _ in seeds], gradients)

    def release(self) -> None:
        """After its backward pass: give the program plain tensors again."""
        with subclasses.dispatch_disabled():
            if self.operand and isinstance(self.operand.node, Leaf):  # The usual loss needs no `Formula`.
                RECORDER.end_backward((self.operand.node,))
            elif self.recorded:
                RECORDER.end_backward(set(self.recorded.nodes))

    def _read_context(self, weight: Weight, config: ExecutorConfig) -> None:
        contexts = self._contexts = attribution.contexts_of_loss(self._tensor, is_weighted=weight is not None)
        self._has_mixed_fillers = len(contexts) > 1 and len({each.filler_ranks for each in contexts}) > 1
        if self._has_mixed_fillers:
            if weight is not None:
                raise PacelineError(_MIXED_FILLER)
            self.context = ShareContext(sizes=(None,))
            self.is_filler = all(each.is_filler for each in contexts)
            self.has_filler = any(each.is_filler for each in contexts)
        else:
            self.context = contexts[0] if len(contexts) == 1 else attribution.merge(contexts)
            self.is_filler = self.has_filler = self.context.is_filler
        context = self.context
        self.assumes_equal_shares = False
        if context.placement and config.exact:
            if context.gathered_without_grad and not context.gathered_with_grad:
                raise PacelineError(f"This step follows a paceline.gather with no gradient. {GATHER_ADVICE}")
            self.assumes_equal_shares = not config.sums_losses and _is_size_of_equal_share(weight, context)
        self.weight = None if weight is None else _stated_count(weight, context)

    def _find_count(self, config: ExecutorConfig, is_alone: bool, is_micro_batch: bool) -> float | None:
        """Decide whether the loss is weighted as a mean, and by what."""
        self._is_recorded_mean = False
        if self.weight == 0 or (self.is_filler and (is_alone or is_micro_batch or not self.operand)):
            return 0.0
        if config.sums_losses:
            return None if not (is_alone or is_micro_batch) and self._is_sum_with_penalty() else 1.0
        if is_alone:
            return 1.0
        if not self.operand:
            return self.weight or float(self.context.samples or 1)
        node = self.operand.node
        is_mean = isinstance(node, SampleSum) and node.reduction.mean_over is not None and node.size == 1
        is_mean = is_mean and not node.hooks
        if self.weight is not None and (is_micro_batch or not self._overrides_weight(is_mean)):
            return self.weight
        if is_mean and isinstance(node, SampleSum) and node.reduction.mean_over is not None and self.root:
            self._is_recorded_mean = True
            return float(node.reduction.mean_over)
        assert self.recorded is not None
        if is_micro_batch and not self.recorded.effective_sums():
            has_graph = self.root is not None and not isinstance(self.root.edge, Tensor)
            if not has_graph or self.recorded.sums:
                return 0.0
            if self.is_verified:  # All ranks compute it alike, as from gathered rows.
                return float(self.context.samples or 1)
        return None

    def _overrides_weight(self, is_mean: bool) -> bool:
        """Whether the record is sure enough to count where the stated weight may be wrong."""
        if not self.is_verified or (is_mean and gpu.holds(self._tensor)):  # Reading its count would wait.
            return False
        assert self.recorded is not None
        return not any(node.compiled_frames for node in self.recorded.nodes)

    def _is_sum_with_penalty(self) -> bool:
        """Whether adding up the ranks' losses would count a function of parameters once for each."""
        if not self.recorded or not self.is_verified:
            return False
        has_penalty = any(isinstance(leaf, Input) and leaf.has_grad for leaf in self.recorded.leaves)
        has_mean = any(leaf.reduction.mean_over is not None for leaf in self.recorded.sums)
        return has_penalty and not has_mean and self.analyze().degree == 1

    def _is_of_filler(self, node: SampleSum) -> bool:
        if not self._has_mixed_fillers:
            return self.is_filler
        tracked = {origin.trace.context for leaf in self.formula.sums for origin in leaf.origins}
        own = [origin.trace.context for origin in node.origins if origin.trace.context in self._contexts]
        shares = own or [context for context in self._contexts if context not in tracked]
        if len({share.filler_ranks for share in shares}) != 1:
            raise PacelineError(_MIXED_FILLER)
        return shares[0].is_filler


def _is_size_of_equal_share(weight: Weight, context: ShareContext) -> bool:
    """Whether `weight` is the size that shares would have if they were equal, and not by length."""
    if context.may_span_batches or not isinstance(weight, Real):
        return False
    return weight == sum(filter(None, context.sizes)) / len(context.sizes)


def _stated_count(weight: Weight, context: ShareContext) -> float:
    """The count that `weight` states. A filler's is not looked at, since it may be NaN."""
    if isinstance(weight, str):
        if weight != "samples":
            raise ValueError(f'weight must be a number or "samples", not {weight!r}.')
        if context.samples is None:
            raise ValueError(
                'weight="samples" needs one loop over executor.batches that the loss is known to be from, '
                "and whose batches tell their size."
            )
        return 0.0 if context.is_filler else float(context.samples)
    if context.is_filler:
        return 0.0
    if not isinstance(weight, Real) and not (isinstance(weight, Tensor) and weight.numel() == 1):
        raise TypeError(f'weight must be one number or "samples", not {weight!r}.')
    count = float(weight.item() if isinstance(weight, Tensor) else weight)
    if not 0 <= count < math.inf:
        raise ValueError(f"weight must be finite and not negative, but is {count}.")
    return count
