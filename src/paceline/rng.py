"""The random streams of torch, NumPy and `random`: those common to all ranks, and each rank's own.

Outside a loop over `batches` the common streams are installed, so that ranks agree on splits and shuffles.
Inside, each rank draws from its own, so that dropout and augmentation differ.
"""

import contextlib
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
        self._depth = 0  # How many blocks that use this rank's own streams are open.
        # While this rank's own streams are installed:
        self._common: RngState | None = None
        self._diverged: RngState | None = None  # What was installed before, if that was not rank 0's.
        self._common_on_gpu: tuple[torch.Generator, torch.Tensor] | None = None
        # While the common streams are installed:
        self._own: RngState | None = None
        self._digest_at_exit = ""  # Of the common streams, when they were last installed.

    @contextlib.contextmanager
    def own(self, group: Group, is_collective: bool = True) -> Iterator[None]:
        """Draw from this rank's own streams in a block. Blocks may nest and overlap.

        Args:
            is_collective: Whether all ranks call this, so that they can take rank 0's streams as the common
                ones. `common` needs that.
        """
        if not self._depth:
            self._install_own(group, is_collective)
            self._seed_gpu()
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                self._install_common()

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

    def _install_own(self, group: Group, is_collective: bool) -> None:
        installed = RngState.capture()
        digest = installed.digest()
        digests = gather_json(group, digest) if is_collective else [digest]
        # A rank that its program seeded apart loads data as rank 0 does, and gets its streams back after.
        self._diverged = installed if digest != digests[0] else None
        self._common = installed if len(set(digests)) == 1 else broadcast_object(installed)
        if self._own and digest == self._digest_at_exit:
            self._own.install()
        else:
            seed_from_text(f"{digests[0]} {digest} {group.rank}")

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
