"""Stale synchronous parallel training: a bound on how many steps a rank may be ahead of the slowest."""

import torch

from paceline import kvstore


class StalenessBound:
    """Counts steps in a store of its own, which a rank leaves when it has no more to make.

    The parameters' store could not: it counts key by key, and ranks may use different parameters.
    With a `staleness` of None there is no bound, and every method does nothing.
    """

    def __init__(self, staleness: int | None) -> None:
        self.is_bounded = staleness is not None
        self._staleness = staleness
        self._store: kvstore.KVStore | None = None

    def open(self) -> None:
        """Begin counting, from zero on all ranks. They all call it."""
        if self.is_bounded:
            self._store = kvstore.create("dist_async", staleness=self._staleness)
            self._store.init("steps", torch.zeros(1))
            self._store.set_optimizer("sgd", lr=0)

    def count_step(self) -> None:
        """Count a step of this rank, and wait until no rank is too far behind."""
        if self._store:
            self._store.pushpull("steps", torch.zeros(1))

    def close(self) -> None:
        """Stop counting, so that no rank waits for this one's steps."""
        store = self._store
        self._store = None
        if store:
            store.close()
