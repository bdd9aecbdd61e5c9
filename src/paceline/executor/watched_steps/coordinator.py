"""Connects the loops and the executors of a process to its watched steps."""

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator, Sequence
from types import CodeType

import torch
from torch import Tensor, nn

from paceline._torch.operators import mode_stacks
from paceline._torch.training import autograd, compiled_frames
from paceline.collectives.group import Group
from paceline.collectives.objects import gather_json
from paceline.errors import PacelineError
from paceline.executor.data import batch_context
from paceline.executor.data.loop import Delivery
from paceline.executor.data.share import Padding, Share
from paceline.executor.loss.formula import Formula
from paceline.executor.loss.local_loss import Loss
from paceline.executor.loss.recording.kernels import KERNELS
from paceline.executor.loss.recording.recorder import RECORDER
from paceline.executor.watched_steps.padding import PaddingWatcher
from paceline.executor.watched_steps.schedule import WatchSchedule
from paceline.executor.watched_steps.session import WatchSession
from paceline.kernels.overrides import counted

logger = logging.getLogger(__name__)

_NO_PAUSE = contextlib.nullcontext()
_EAGER_WARNING = (
    "The loss at {} is computed under torch.compile(fullgraph=True), which hides its sums over samples, so "
    "compiled functions now run eagerly. Compute the loss outside, or pass the count that it is a mean over "
    "as weight=."
)


class WatchCoordinator:
    """Starts and ends the process's watch sessions. Its executors share it, as one's loop may serve another.

    Attributes:
        in_use: Gives the context in which an executor with `exact=True` is open.
    """

    def __init__(self) -> None:
        self.in_use = counted(self._in_use)
        self._schedule: WatchSchedule | None = None  # While it is in use.
        self._session: WatchSession | None = None
        self._stack = contextlib.ExitStack()  # Until the last executor closes.
        self._refusal: str | None = None
        self._first_node: int | None = None  # How many autograd nodes there were when the iteration began.
        self._idle_nodes = 0  # How many there were at `note_idle`.
        self._has_been_idle = False  # Since the last iteration on a kept batch began.
        self._kept: Delivery | None = None  # That iteration's batch.
        self._eager_codes: set[CodeType] = set()
        self._must_stay_eager = False
        self._evaluation: PaddingWatcher | None = None  # During an iteration without autograd.
        self._evaluation_stack = contextlib.ExitStack()
        self._evaluation_thread = 0

    # For a loop over `batches`: see `LoopObserver`.

    def before_loading(self) -> None:
        """A loop is about to load a batch, or to end."""
        self._end_evaluation()
        if self._session:
            self._session.pause()

    def begin_iteration(self, loop: object, shares: Sequence[Share], is_first: bool) -> None:
        """A loop is about to give these shares to the program."""
        if not self._schedule:
            return
        if self._session and self._session.end_iteration():
            self._end_session()
        RECORDER.begin_iteration()
        self._first_node = autograd.count_nodes()
        self._watch_iteration(loop, shares, is_first, self._schedule)
        if not torch.is_grad_enabled():
            self._begin_evaluation(shares[0])

    def _watch_iteration(
        self, loop: object, shares: Sequence[Share], is_first: bool, schedule: WatchSchedule
    ) -> None:
        if self._session and not (torch.is_grad_enabled() or schedule.watches_single_samples):
            return
        if not self._session and (steps := schedule.steps_to_watch(shares[0].context, is_first)):
            if batch_context.has_untracked_copies():  # The watcher would take them for common values.
                return
            self._begin_session(steps)
            shares = [*batch_context.zipped_shares(), *shares]
        if self._session:
            self._session.show(loop, shares)
            self._session.resume()

    def end_loop(self, loop: object) -> None:
        """A loop has ended. If it ran inside a watched iteration, that goes on."""
        self.note_idle()
        if not self._session or not self._session.is_in_own_thread:
            return
        if loop in self._session.loops:
            self._end_session()
        else:
            self._session.resume()

    def take_up(self, delivery: Delivery, is_result: bool, is_query: bool) -> None:
        """The program is about to use a tracked batch. Outside all loops, that may begin an iteration."""
        if not self._schedule:
            return
        if not (is_result or batch_context.is_in_loop()) and self._begins_iteration(delivery):
            self._begin_kept_iteration(delivery, self._schedule)
        session = self._session
        if session and session.is_running and not session.knows(delivery.context):
            session.mark(delivery.as_share())
            if is_query and delivery.context.samples:  # The watcher has missed the size that is read.
                RECORDER.reads.append(delivery.context.samples)

    # For an executor.

    def note_idle(self) -> None:
        """No forward pass is under way, as after a backward pass."""
        self._idle_nodes = autograd.count_nodes()
        self._has_been_idle = True

    def paused(
        self, loss: object = None, is_micro_batch: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """A block of the executor's own work, which is not watched. It may begin with a finished loss."""
        if self._evaluation:
            self._end_evaluation()
        if self._session and self._session.is_running:
            return self._session.paused(loss, is_micro_batch)
        if self._schedule and not self._session and self._first_node is not None:
            self._schedule.note_graph_size(autograd.count_nodes() - self._first_node)
        self._first_node = None
        return _NO_PAUSE

    def review(self, loss: Loss, tensor: Tensor, model: nn.Module | None) -> None:
        """Act on a loss that an executor has read. With no `model`, nothing is refused."""
        assert self._schedule is not None
        if self._session:
            loss.violation = self._session.find_violation(tensor, model)
            if loss.violation:
                self._schedule.has_refused = True
            elif loss.recorded and loss.needs_record:
                self._prepare_to_follow(loss.recorded, self._schedule)
        elif not loss.is_verified and loss.weight is None and loss.context.sizes and loss.recorded:
            self._schedule.await_loss(leaf.key for leaf in loss.recorded.leaves)

    def take_refusal(self) -> str | None:
        """Why the gradients collected since the last call must not be applied, if they must not."""
        if self._session:
            self._check_positions(self._session)
        refusal = self._refusal
        self._refusal = None
        return refusal

    def agree_on_refusal(self, group: Group) -> str | None:
        """After the backward pass of a padded loader's first steps: any rank's refusal. All ranks call it.

        Later ones wait for `take_refusal`, so that steady steps need no further exchange.
        """
        padding = _latest_padding()
        if padding is None or not padding.checks_left:
            return None
        refusal = next(filter(None, gather_json(group, self._refusal)), None)
        if refusal:
            self._refusal = None
        else:
            padding.checks_left -= 1
        return refusal

    def check_result(self, value: object, group: Group) -> None:
        """Before a padded loader's first results are fetched or summed. All ranks call it.

        Raises:
            PacelineError: On some rank, the value has been computed from padding without autograd.
        """
        padding = _latest_padding()
        if padding is None or not padding.result_checks_left:
            return
        watcher = self._evaluation or (self._session.padding if self._session else None)
        if refusal := next(filter(None, gather_json(group, watcher and watcher.refusal_of(value))), None):
            padding.is_evaluated = False  # A program that catches the error must get it again.
            raise PacelineError(refusal)
        padding.result_checks_left -= 1

    def _begin_evaluation(self, share: Share) -> None:
        """Follow the padding of a loader's first batch without autograd."""
        padding = share.context.padding
        if padding is None or padding.is_evaluated or not mode_stacks.MODES.is_available:
            return
        padding.is_evaluated = True
        padding.result_checks_left = Padding.result_checks_left
        if self._session and self._session.is_running:  # It follows the padding itself.
            return
        self._evaluation = PaddingWatcher(self._refuse)
        self._evaluation_thread = threading.get_ident()
        self._evaluation.mark(share)
        self._evaluation_stack.enter_context(compiled_frames.compilation_off())
        self._evaluation.start(self._evaluation_stack)

    def _end_evaluation(self) -> None:
        if self._evaluation and threading.get_ident() == self._evaluation_thread:
            self._evaluation = None
            self._evaluation_stack.close()

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        self._schedule = WatchSchedule()
        self._schedule.is_always_due = not KERNELS.is_available()
        with self._stack, KERNELS.in_use():
            try:
                yield
            finally:
                self._end_evaluation()
                self._end_session()
                self._schedule = self._refusal = self._kept = None
                self._eager_codes.clear()

    def _begins_iteration(self, delivery: Delivery) -> bool:
        """Whether no forward pass has begun, and this is not another loop's batch for the same iteration."""
        if autograd.count_nodes() != self._idle_nodes:
            return False
        previous = self._kept
        return self._has_been_idle or (previous is not None and previous.loop is delivery.loop)

    def _begin_kept_iteration(self, delivery: Delivery, schedule: WatchSchedule) -> None:
        """As `begin_iteration`. No session begins where the watcher would miss a batch, or its results."""
        is_same_batch = delivery is self._kept
        if is_same_batch and not self._has_been_idle:
            return
        self._kept = delivery
        self._has_been_idle = False
        if self._session and self._session.end_iteration():
            self._end_session()
        if is_same_batch:
            self._has_been_idle = True  # It may only be looked at, after its step.
            return
        RECORDER.begin_iteration()
        self._first_node = self._idle_nodes
        if self._session or not torch.is_grad_enabled():
            return
        steps = schedule.steps_to_watch(delivery.context, is_first=not delivery.loop.has_had_loss)
        if steps and not (delivery.loop.plain_copies() or compiled_frames.running()):
            self._begin_session(steps)
        if self._session:
            self._session.resume()

    def _begin_session(self, steps: int) -> None:
        if mode_stacks.MODES.is_available:
            logger.debug("Watching the next %d steps.", steps)
            self._session = WatchSession(steps, self._refuse)

    def _end_session(self) -> None:
        if self._session:
            self._session.close()
            self._refusal = self._refusal or self._session.find_kept_gradient()
            if self._schedule:
                self._session.inform(self._schedule)
            self._check_positions(self._session)
            self._session = None
        if self._must_stay_eager:
            self._must_stay_eager = False
            self._stack.enter_context(compiled_frames.compilation_off())

    def _check_positions(self, session: WatchSession) -> None:
        if refusal := session.find_role_by_position():
            self._refuse(refusal)

    def _refuse(self, refusal: str) -> None:
        if self._schedule:
            self._refusal = refusal
            self._schedule.has_refused = True

    def _prepare_to_follow(self, formula: Formula, schedule: WatchSchedule) -> None:
        """Let later steps record this loss unwatched, or if they cannot, have them watched."""
        for node in formula.nodes:
            has_other_uses = 0 < RECORDER.watched_sums[node.key] < KERNELS.calls[node.key]
            if (has_other_uses or node.key in RECORDER.needs_watching) and not schedule.is_always_due:
                logger.info("Every step is watched, since others would miss the sum at %s.", node.site)
                schedule.is_always_due = True
            if node.compiled_frames:
                self._keep_eager(node.compiled_frames, node.site)

    def _keep_eager(self, frames: compiled_frames.CompiledFrames, site: object) -> None:
        codes = set(frames.codes) - self._eager_codes
        if not codes:
            return
        logger.info("The functions around %s are left out of torch.compile's graphs.", site)
        self._eager_codes |= codes
        self._stack.enter_context(compiled_frames.kept_eager(codes))
        if frames.is_full_graph and not self._must_stay_eager:  # That would refuse to run with no graph.
            warnings.warn(_EAGER_WARNING.format(site), stacklevel=6)
            self._must_stay_eager = True


def _latest_padding() -> Padding | None:
    loop = batch_context.latest_loop()
    return loop.active[-1].context.padding if loop and loop.active else None


WATCHING = WatchCoordinator()
