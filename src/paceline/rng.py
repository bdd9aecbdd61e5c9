"""The random streams of torch, NumPy and `random`: those common to all ranks, and each rank's own.

Outside a loop over `batches` the common streams are in use, so that ranks agree on splits and shuffles.
Inside, each rank draws from its own, so that dropout and augmentation differ.
"""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from paceline import gpu
from paceline.collectives.group import Group
from paceline.collectives.objects import broadcast_object, gather_json


class RngState(NamedTuple):
    torch_state: torch.Tensor
    numpy_state: Any
    python_state: Any

    @classmethod
    def capture(cls) -> "RngState":
        return cls(torch.get_rng_state(), np.random.get_state(legacy=False), random.getstate())

    def install(self) -> None:
        torch.set_rng_state(self.torch_state)
        np.random.set_state(self.numpy_state)
        random.setstate(self.python_state)

    def digest(self) -> str:
        parts = [np.asarray(part).tobytes() for part in self.numpy_state["state"].values()]
        parts += [self.torch_state.numpy().tobytes(), str(hash(self.python_state[1])).encode()]
        return hashlib.sha256(b"".join(parts)).hexdigest()


class RankStreams:
    """This process's streams that are not installed at the moment.

    A rank's own streams go on from loop to loop. They start anew, from the common ones, whenever the program
    has drawn from or seeded those in between: so seeding decides everything, as it does in one process.
    """

    def __init__(self) -> None:
        self._loops = 0
        self._common: RngState | None = None  # While a loop runs.
        self._own: RngState | None = None  # Between loops.
        self._apart: RngState | None = None  # What this rank had before the loop, if that was not common.
        self._left_at = ""  # The digest of the common streams when the last loop ended.
        self._on_gpu: tuple[torch.Generator, torch.Tensor] | None = None  # Its common state, in a loop.

    @contextlib.contextmanager
    def own(self, group: Group) -> Iterator[None]:
        """Called by all ranks around a loop. Loops may nest and overlap."""
        if not self._loops:
            self._enter(group)
            self._part_on_gpu()
        self._loops += 1
        try:
            yield
        finally:
            self._loops -= 1
            if not self._loops:
                self._leave()

    @contextlib.contextmanager
    def common(self) -> Iterator[None]:
        """Inside a loop: draw for a moment what all ranks draw."""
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
        now = RngState.capture()
        if self._common is not None:
            return self._apart or self._common, now
        return now, self._own if now.digest() == self._left_at else None

    def restore(self, common: RngState, own: RngState | None) -> None:
        if self._loops:
            self._common, self._apart = common, None
            if own:
                own.install()
        else:
            common.install()
            self._own, self._left_at = own, common.digest()

    def _enter(self, group: Group) -> None:
        common = RngState.capture()
        digest = common.digest()
        digests = gather_json(group, digest)
        # A rank that its program seeded apart loads data as rank 0 does, and gets its streams back after.
        self._apart = common if digest != digests[0] else None
        self._common = common if len(set(digests)) == 1 else broadcast_object(common)
        if self._own and digest == self._left_at:
            self._own.install()
            return
        seeds = np.frombuffer(
            hashlib.sha256(f"{digests[0]} {digest} {group.rank}".encode()).digest(), np.uint32
        )
        torch.default_generator.manual_seed(int(seeds[0]))
        np.random.seed(seeds[1:3] if common.numpy_state["bit_generator"] == "MT19937" else int(seeds[1]))
        random.seed(seeds[3:].tobytes())

    def _part_on_gpu(self) -> None:
        """The GPU's stream is seeded from this rank's own, so a checkpoint needs nothing more."""
        if (generator := gpu.generator()) is not None:
            self._on_gpu = generator, generator.get_state()
            generator.manual_seed(int(torch.randint(1 << 62, (), device="cpu")))

    def _leave(self) -> None:
        if self._on_gpu:
            self._on_gpu[0].set_state(self._on_gpu[1])
            self._on_gpu = None
        common, self._own = self.snapshot()
        self._common = None
        self.restore(common, self._own)


STREAMS = RankStreams()
