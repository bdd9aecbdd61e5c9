"""Decides which iterations are watched. Watching changes no result, so each rank decides for itself."""

from collections.abc import Iterable

import torch

from paceline._torch.training import compiled_frames
from paceline.executor.data.share import ShareContext
from paceline.executor.loss.recording.sites import MEMORY, Key, current_site

FIRST_STEPS = 2  # Of a new loop. The second shows what the first has left for it, such as a running mean.
_MAX_WAIT = 32  # Iterations that are watched for a loss to come again.
_MAX_GRAPH_SIZES = 256

# An iteration that is watched with no new loop or loss takes a credit. That keeps their cost to about 1%.
_MAX_CREDITS = 4
_ITERATIONS_PER_CREDIT = 250


class WatchSchedule:
    """Calls for a watch at a new loop, after a loss with new terms, and as credits allow at other changes.

    Attributes:
        is_always_due: Whether every iteration is watched.
        watches_single_samples: Whether every share of one sample is, in evaluation too.
        watches_new_sizes: Whether every batch is whose shares' sizes are not among `watched_sizes`.
        has_refused: Whether a watched step has been refused.
    """

    def __init__(self) -> None:
        self.is_always_due = False
        self.watches_single_samples = False
        self.watches_new_sizes = False
        self.watched_sizes: set[tuple[int | None, ...]] = set()
        self.has_refused = False
        self._seen_loops: set[int] = set()
        self._has_seen_only_single = False  # One sample shows little of how samples are mixed.
        self._awaited: set[Key] = set()
        self._ever_awaited: set[Key] = set()
        self._wait = 0
        self._credit = _MAX_CREDITS * _ITERATIONS_PER_CREDIT
        self._graph_sizes: set[int] = set()
        self._has_new_graph = False

    def steps_to_watch(self, context: ShareContext, is_first: bool) -> int:
        """How many steps to watch from the iteration that begins now, which may be the first of its pass."""
        if not torch.is_grad_enabled():
            return int(self.watches_single_samples and context.samples == 1)
        self._credit += 1
        if is_first and (site := current_site().number) not in self._seen_loops:
            self._seen_loops.add(site)
            steps = FIRST_STEPS
        elif self.has_refused:  # A program that catches the error must get it again.
            steps = FIRST_STEPS
        else:
            steps = int(self._is_needed(context) or self._spend_credit(is_first))
        if steps:
            self._has_seen_only_single = context.samples == 1
        return steps

    def await_loss(self, keys: Iterable[Key]) -> None:
        """Watch until a loss with these leaves comes again, unless that has been tried."""
        unseen = set(keys) - MEMORY.watched
        if not unseen <= self._ever_awaited:
            self._ever_awaited |= unseen
            self._awaited = unseen
            self._wait = _MAX_WAIT

    def note_graph_size(self, nodes: int) -> None:
        """Note how many autograd nodes a forward pass has made. A new number shows other operators."""
        if nodes not in self._graph_sizes and len(self._graph_sizes) < _MAX_GRAPH_SIZES:
            self._has_new_graph = bool(self._graph_sizes)
            self._graph_sizes.add(nodes)

    def _is_needed(self, context: ShareContext) -> bool:
        if self.watches_single_samples and context.samples == 1:
            return True
        if self.watches_new_sizes and context.sizes not in self.watched_sizes:
            return True
        if self._wait and not self._awaited <= MEMORY.watched:
            self._wait -= 1
            return True
        return self.is_always_due or (self._has_seen_only_single and context.samples != 1)

    def _spend_credit(self, is_first: bool) -> bool:
        has_surplus = self._credit > (_MAX_CREDITS + 1) * _ITERATIONS_PER_CREDIT
        if not (is_first or self._has_new_graph or has_surplus) or self._credit < _ITERATIONS_PER_CREDIT:
            return False
        self._credit -= _ITERATIONS_PER_CREDIT
        self._has_new_graph = False
        return not compiled_frames.has_compiled()  # A watched step runs eagerly, and would round differently.
