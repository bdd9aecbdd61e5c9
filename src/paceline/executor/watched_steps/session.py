"""One watcher, from a batch's delivery until the iteration that follows its last step."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from paceline._torch.training import compiled_frames, subclasses
from paceline.executor.data.share import Share, ShareContext
from paceline.executor.loss import counts
from paceline.executor.loss.formula import Formula
from paceline.executor.loss.recording import reductions
from paceline.executor.loss.recording.kernels import KERNELS
from paceline.executor.loss.recording.nodes import NodeUse, node_of
from paceline.executor.loss.recording.recorder import RECORDER
from paceline.executor.loss.recording.sites import MEMORY, current_site
from paceline.executor.watch import ShareNumber, Watcher
from paceline.executor.watched_steps.padding import PaddingWatcher
from paceline.executor.watched_steps.schedule import FIRST_STEPS, WatchSchedule

logger = logging.getLogger(__name__)

_MAX_BATCHES = 32  # That a loop may read ahead, or add up the losses of, before its step.
_MAX_BATCHES_OF_EVALUATION = 2


class WatchSession:
    """A watcher, which is on while the program's own code runs.

    Args:
        steps: How many iterations with a loss it lasts.
        refuse: Gets the text of a refusal that is found in a backward pass.

    Attributes:
        padding: Follows the shares' padding while the watcher is on.
        loops: That of each batch which the watcher has been shown.
        is_running: Whether the watcher is on.
    """

    def __init__(self, steps: int, refuse: Callable[[str], None]) -> None:
        self.padding = PaddingWatcher(refuse)
        self._remaining_steps = steps
        self.loops: list[object] = []
        self._shown: set[ShareContext] = set()
        self.is_running = False
        self._watcher = RECORDER.watcher = Watcher(_SumListener(), is_first=steps == FIRST_STEPS)
        self._running = contextlib.ExitStack()
        self._thread = threading.get_ident()
        self._has_had_loss = False  # In this iteration.
        self._has_had_any_loss = False
        self._batches_without_loss = 0
        self._unchecked_model: nn.Module | None = None  # Until `find_role_by_position`.
        KERNELS.calls.clear()
        RECORDER.watched_sums.clear()

    def inform(self, schedule: WatchSchedule) -> None:
        """Tell a schedule which later steps need a watcher, by what this one has seen."""
        schedule.watches_single_samples |= self._watcher.has_squeezed_rows
        schedule.watches_new_sizes |= self._watcher.has_branched_on_size
        if self._watcher.has_branched_on_total and not schedule.is_always_due:
            logger.info("Every step is watched, since the loss branches on a total that is near its bound.")
            schedule.is_always_due = True
        schedule.watched_sizes.update(context.sizes for context in self._shown)

    @property
    def is_in_own_thread(self) -> bool:
        """Whether the caller may pause and resume it. PyTorch keeps its modes for each thread."""
        return threading.get_ident() == self._thread

    def end_iteration(self) -> bool:
        """Note that an iteration has ended. Returns whether a further one would show nothing new."""
        if self._has_had_loss:
            self._has_had_loss = False
            self._remaining_steps -= 1
            self._batches_without_loss = 0
            return not self._remaining_steps
        self._batches_without_loss += self._watcher.has_seen_rows  # Until then they are skipped or listed.
        has_grad = any(node.has_grad for node in RECORDER.latest.values())
        is_evaluation = self._watcher.has_seen_rows and not has_grad
        limit = _MAX_BATCHES_OF_EVALUATION if is_evaluation else _MAX_BATCHES
        return self._batches_without_loss >= limit

    def show(self, loop: object, shares: Sequence[Share]) -> None:
        """Tell the watcher of the shares that the program gets next."""
        self.loops.append(loop)
        for share in shares:
            self.mark(share)
            self.padding.mark(share)
        sizes = shares[0].context.real_sizes if len(shares) == 1 else None
        self._watcher.await_loss(sizes or [])

    def mark(self, share: Share) -> None:
        """Tell the watcher of a share that the program has, or is about to get."""
        context = share.context
        self._shown.add(context)
        self._watcher.mark_batch(share.batch, context.samples, context.dim, context.joint_samples)

    def knows(self, context: ShareContext) -> bool:
        """Whether the watcher has been told of this share."""
        return context in self._shown

    def resume(self) -> None:
        """Turn the watcher on."""
        if not self.is_running and self.is_in_own_thread:
            self.is_running = True
            self._running.enter_context(compiled_frames.compilation_off())
            self.padding.start(self._running)
            self._running.callback(self._watcher.stop)
            self._watcher.start()

    def pause(self) -> None:
        """Turn the watcher off."""
        if self.is_in_own_thread:
            self.is_running = False
            self._running.close()

    @contextlib.contextmanager
    def paused(self, loss: object, is_micro_batch: bool) -> Iterator[None]:
        """A block of the executor's own work, which may begin with a finished loss."""
        if isinstance(loss, Tensor) and not (is_micro_batch and self._adopt_one_sample(loss)):
            self._watcher.settle(loss)
        self.pause()
        try:
            yield
        finally:
            if RECORDER.watcher is self._watcher:
                self.resume()

    def find_violation(self, loss: Tensor, model: nn.Module | None) -> str | None:
        """Why a step on this loss would not give one process's result. With no `model`, it is None."""
        self._has_had_loss = self._has_had_any_loss = True
        self._watcher.await_loss([])
        if model is None:
            return None
        self._unchecked_model = model
        self._watcher.note_loss(loss)
        return self._watcher.find_violation(loss, model)

    def find_role_by_position(self) -> str | None:
        """Why the losses so far would not, taken together."""
        model = self._unchecked_model
        self._unchecked_model = None
        return None if model is None else self._watcher.find_role_by_position(model)

    def find_kept_gradient(self) -> str | None:
        """Why later steps would not, after a loop with no step but with backward passes of its own."""
        is_split = any(len(context.sizes) > 1 for context in self._shown)
        return self._watcher.find_kept_gradient() if is_split and not self._has_had_any_loss else None

    def _adopt_one_sample(self, loss: Tensor) -> bool:
        """If a micro-batch is one sample, its reductions are sums over samples. Returns whether it is."""
        with self._watcher.paused(), subclasses.dispatch_disabled():
            node = node_of(loss)
        if node is None or node.sample is None:
            return False
        for leaf in Formula(NodeUse(node, None, requires_grad=True)).sums:
            MEMORY.is_sum[leaf.key] = True
            RECORDER.watched_sums[leaf.key] += 1
        return True

    def close(self) -> None:
        """End the session."""
        self.pause()
        RECORDER.watcher = None


class _SumListener:
    """Passes what a watcher finds to the recorder."""

    def on_sum(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """Record a sum over samples. `op` is None for one that a loop over the samples has added up."""
        if RECORDER.is_nested:
            return
        overload = op.__name__.removesuffix(".default") if op else None
        first, *others = result if isinstance(result, tuple | list) else (result,)
        labels = others[0] if overload in reductions.LABEL_LOSSES else None
        RECORDER.add_watched_sum(overload, args, kwargs, first, labels)

    def run_on_sums(self, op: Any, args: Any, kwargs: Any, numbers: Sequence[ShareNumber]) -> Any:
        """Run and record an operator on sums."""
        return RECORDER.run_operator(op, args, kwargs, numbers)

    def on_escape(self, value: float) -> None:
        """Note a count that has become a plain number."""
        RECORDER.reads.append(value)

    def on_threshold(self, relation: str, count: float, bound: float) -> None:
        """Have the step compare the joint count too."""
        RECORDER.note_threshold(current_site(), relation, count, bound)

    def degree_of_sum(self, tensor: Tensor) -> float:
        """How a function of sums grows with the share: 0 for a mean, and 1 for a count."""
        with subclasses.dispatch_disabled(), RECORDER.nested():
            return counts.analyze(Formula(RECORDER.operand_of(tensor)), ShareContext(), ()).degree
