"""The random streams of torch, NumPy and `random`: those common to all ranks, and each rank's own.

Outside a loop over `batches` the common streams are installed, so that ranks agree on splits and shuffles.
Inside, each rank draws from its own, so that dropout and augmentation differ. A draw that decides for the
whole batch comes from neither: `executor.draws` seeds it from the iteration's number, which is kept here.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch

from paceline import gpu
from paceline.collectives.group import Group
from paceline.collectives.objects import broadcast_object, gather_json
from paceline.util.generators import RngState, seed_from_text

_ITERATION_DIGITS = 12  # Hexadecimal ones. Any reader of JSON keeps such a number exact.


class StreamStates(NamedTuple):
    """All that decides a rank's draws. The last two are None if the next loop would start them anew."""

    common: RngState
    own: RngState | None
    iteration: int | None


class RankStreams:
    """Switches between the common streams and this rank's own, and keeps those that are not installed.

    A rank's own streams go on from loop to loop. They start anew, from the common ones, whenever the program
    has drawn from or seeded those in between: so seeding decides everything, as it does in one process.

    Attributes:
        iteration: A number for the iteration under way, the same on all ranks. It counts up from a hash of
            the common streams, and goes on or starts anew when rank 0's own streams do.
        restarts: How often that number has been set, and not counted up.
        samples: How many samples this rank has in that iteration, if that is known.
        shares_in_use: The share of each loop whose body is running.
        is_loading: Whether a loop is getting its next batch.
        is_after_backward: Whether the iteration has had a backward pass.
        backward_passes: How many there have been in all.
    """

    def __init__(self) -> None:
        self.iteration = 0
        self.restarts = 0
        self.samples: int | None = None
        self.shares_in_use: dict[object, object] = {}
        self.is_loading = False
        self.is_after_backward = False
        self.backward_passes = 0
        self._body_thread: int | None = None
        self._is_prefetched = False  # Whether a prefetch thread ran the latest loop, whose body outlasts it.
        self._has_iteration = False  # Whether `iteration` is one to go on from.
        self._lock = threading.RLock()  # A prefetch thread's loop may end during a forward pass.
        self._depth = 0  # How many blocks that use this rank's own streams are open.
        self._foreground_loops = 0  # Unlike `_depth`, this is the same on all ranks.
        self._hold: contextlib.ExitStack | None = None
        # While this rank's own streams are installed:
        self._common: RngState | None = None
        self._diverged: RngState | None = None  # What was installed before, if that was not rank 0's.
        self._common_on_gpu: tuple[torch.Generator, torch.Tensor] | None = None
        # While the common streams are installed:
        self._own: RngState | None = None
        self._digest_at_exit = ""  # Of the common streams, when they were last installed.

    @contextlib.contextmanager
    def own(self, group: Group, body_thread: int | None = None) -> Iterator[None]:
        """Called by all ranks around a loop, which draws from this rank's own streams. Loops may overlap.

        Args:
            body_thread: Given if a prefetch thread runs the loop, which ranks then leave at any time: the
                thread that uses its batches.
        """
        self.release_own()
        with self._own_installed(group, is_collective=not self._foreground_loops):
            self._is_prefetched = body_thread is not None
            if self._is_prefetched:
                self.begin_iteration(None)
                self._body_thread = body_thread
                yield
                return
            outer_samples = self.samples
            self._foreground_loops += 1
            self.is_loading = True
            try:
                yield
            finally:
                self._foreground_loops -= 1
                self.is_loading = False
                self.samples = outer_samples

    def begin_iteration(self, samples: int | None) -> None:
        """Record that this thread is about to run a loop's body, on a share of so many samples."""
        self.iteration += 1
        self.samples = samples
        self.is_loading = self.is_after_backward = False
        self._body_thread = threading.get_ident()

    def end_backward(self) -> None:
        """Record the end of an executor's backward pass, which also ends `hold_own`."""
        self.release_own()
        self.backward_passes += 1
        self.is_after_backward = True
        if self._is_prefetched:  # When that thread delivers a batch is a matter of timing.
            self.begin_iteration(None)

    def is_in_iteration(self) -> bool:
        """Whether a loop's body is running, in any thread."""
        return (self._depth > 0 or self._is_prefetched) and not self.is_loading

    def is_in_body(self) -> bool:
        """Whether this thread is running a loop's body."""
        return self.is_in_iteration() and self._body_thread == threading.get_ident()

    def leave_body(self) -> None:
        """In a forked process, such as a loader's worker: it runs no body, whatever its parent did."""
        self._body_thread = None

    def hold_own(self, group: Group, samples: int | None) -> None:
        """Outside any loop, begin an iteration that lasts until `release_own`. It needs no other rank."""
        if not self._depth:
            self._hold = contextlib.ExitStack()
            self._hold.enter_context(self._own_installed(group, is_collective=False))
            if not self._is_prefetched:
                self.begin_iteration(samples)

    def release_own(self) -> None:
        """Undo `hold_own`, if it is in force."""
        if self._hold is not None:
            self._hold.close()
            self._hold = None

    @contextlib.contextmanager
    def common(self) -> Iterator[None]:
        """Inside `own`: draw for a moment what all ranks draw."""
        assert self._common is not None
        own = RngState.capture()
        self._common.install()
        try:
            yield
        finally:
            self._common = RngState.capture()
            own.install()

    def snapshot(self) -> StreamStates:
        """The common streams, and what the next loop would go on with."""
        installed = RngState.capture()
        if self._common is not None:
            return StreamStates(self._diverged or self._common, installed, self.iteration)
        if installed.digest() != self._digest_at_exit:
            return StreamStates(installed, None, None)
        return StreamStates(installed, self._own, self.iteration if self._has_iteration else None)

    def restore(self, common: RngState, own: RngState | None, iteration: int | None) -> None:
        """Go back to a `snapshot`, inside a loop or outside."""
        self.set_iteration(iteration)
        self._restore_generators(common, own)

    def set_iteration(self, iteration: int | None) -> None:
        """Go on from this number. After None, the next loop starts anew."""
        self._has_iteration = iteration is not None
        if iteration not in (None, self.iteration):
            self.restarts += 1
        self.iteration = self.iteration if iteration is None else iteration

    def _restore_generators(self, common: RngState, own: RngState | None) -> None:
        if self._depth:
            self._common = common
            self._diverged = None
            if own:
                own.install()
        else:
            common.install()
            self._own = own
            self._digest_at_exit = common.digest()

    @contextlib.contextmanager
    def _own_installed(self, group: Group, is_collective: bool) -> Iterator[None]:
        with self._lock:
            if not self._depth:
                self._install_own(group, is_collective)
                self._seed_gpu()
            elif is_collective:
                self._agree_on_common(group, self.snapshot().common, is_collective)
            self._depth += 1
        try:
            yield
        finally:
            with self._lock:
                self._depth -= 1
                if not self._depth:
                    self._install_common()

    def _install_own(self, group: Group, is_collective: bool) -> None:
        digest, first_digest = self._agree_on_common(group, RngState.capture(), is_collective)
        if self._own and digest == self._digest_at_exit:
            self._own.install()
        else:
            seed_from_text(f"{first_digest} {digest} {group.rank}")

    def _agree_on_common(self, group: Group, state: RngState, is_collective: bool) -> tuple[str, str]:
        """Take rank 0's `state` as the common streams, and its `iteration`.

        Returns:
            The digests of this rank's state and of rank 0's.
        """
        digest = state.digest()
        goes_on = self._has_iteration and (self._depth or digest == self._digest_at_exit)
        told = (digest, self.iteration if goes_on else int(digest[:_ITERATION_DIGITS], 16))
        digests, iterations = zip(*(gather_json(group, told) if is_collective else [told]), strict=True)
        if is_collective or not self._is_prefetched:
            self.set_iteration(iterations[0])
        # A rank that its program seeded apart loads data as rank 0 does, and gets its streams back after.
        self._diverged = state if digest != digests[0] else None
        self._common = state if len(set(digests)) == 1 else broadcast_object(state)
        return digest, digests[0]

    def _seed_gpu(self) -> None:
        """The GPU's stream is seeded from this rank's own, so a checkpoint needs nothing more."""
        generator = gpu.generator()
        if generator is not None:
            self._common_on_gpu = generator, generator.get_state()
            seed = torch.randint(1 << 62, (), device="cpu", generator=torch.default_generator)
            generator.manual_seed(int(seed))

    def _install_common(self) -> None:
        if self._common_on_gpu:
            generator, state = self._common_on_gpu
            generator.set_state(state)
            self._common_on_gpu = None
        common, own, _ = self.snapshot()
        self._common = None
        self._restore_generators(common, own)


STREAMS = RankStreams()
os.register_at_fork(after_in_child=STREAMS.leave_body)
