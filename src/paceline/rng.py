"""The random streams of torch, NumPy and `random`: those common to all ranks, and each rank's own.

Outside a loop over `batches` the common streams are installed, so that ranks agree on splits and shuffles.
Inside, each rank draws from its own, so that dropout and augmentation differ.
"""

import contextlib
import threading
from collections.abc import Iterator

import torch

from paceline import gpu
from paceline.collectives.group import Group
from paceline.collectives.objects import broadcast_object, gather_json
from paceline.util.generators import RngState, seed_from_text


class RankStreams:
    """Switches between the common streams and this rank's own, and keeps those that are not installed.

    A rank's own streams go on from loop to loop. They start anew, from the common ones, whenever the program
    has drawn from or seeded those in between: so seeding decides everything, as it does in one process.
    """

    def __init__(self) -> None:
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
    def own(self, group: Group, is_in_background: bool = False) -> Iterator[None]:
        """Called by all ranks around a loop, which draws from this rank's own streams. Loops may overlap.

        Args:
            is_in_background: Whether a prefetch thread runs the loop, which ranks then leave at any time.
        """
        self.release_own()
        with self._own_installed(group, is_collective=not self._foreground_loops):
            if is_in_background:
                yield
                return
            self._foreground_loops += 1
            try:
                yield
            finally:
                self._foreground_loops -= 1

    def hold_own(self, group: Group) -> None:
        """Outside any loop, install this rank's own streams until `release_own`. It needs no other rank."""
        if not self._depth:
            self._hold = contextlib.ExitStack()
            self._hold.enter_context(self._own_installed(group, is_collective=False))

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

    def snapshot(self) -> tuple[RngState, RngState | None]:
        """The common streams, and this rank's own if the next loop would go on with them."""
        installed = RngState.capture()
        if self._common is not None:
            return self._diverged or self._common, installed
        return installed, self._own if installed.digest() == self._digest_at_exit else None

    def restore(self, common: RngState, own: RngState | None) -> None:
        """Go back to a `snapshot`, inside a loop or outside."""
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
                self._agree_on_common(group, self.snapshot()[0], is_collective)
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
        """Take rank 0's `state` as the common streams. Returns the digests of this rank's and of rank 0's."""
        digest = state.digest()
        digests = gather_json(group, digest) if is_collective else [digest]
        # A rank that its program seeded apart loads data as rank 0 does, and gets its streams back after.
        self._diverged = state if digest != digests[0] else None
        self._common = state if len(set(digests)) == 1 else broadcast_object(state)
        return digest, digests[0]

    def _seed_gpu(self) -> None:
        """The GPU's stream is seeded from this rank's own, so a checkpoint needs nothing more."""
        generator = gpu.generator()
        if generator is not None:
            self._common_on_gpu = generator, generator.get_state()
            generator.manual_seed(int(torch.randint(1 << 62, (), device="cpu")))

    def _install_common(self) -> None:
        if self._common_on_gpu:
            generator, state = self._common_on_gpu
            generator.set_state(state)
            self._common_on_gpu = None
        common, own = self.snapshot()
        self._common = None
        self.restore(common, own)


STREAMS = RankStreams()
