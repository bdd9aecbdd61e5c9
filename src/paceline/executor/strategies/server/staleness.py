"""Bounds how many asynchronous steps a rank may be ahead of the slowest."""

import torch

from paceline import kvstore


class Lead:
    """Counts steps in a store of its own, which a rank leaves when it has no more to make.

    The parameters' store could not: it counts key by key, and ranks may use different parameters.
    """

    def __init__(self, staleness: int | None) -> None:
        self._staleness, self.is_bounded = staleness, staleness is not None
        self._store: kvstore.KVStore | None = None

    def open(self) -> None:
        """Called by all ranks: begin level."""
        if self.is_bounded:
            self._store = kvstore.create("dist_async", staleness=self._staleness)
            self._store.init("steps", torch.zeros(1))
            self._store.set_optimizer("sgd", lr=0)

    def count_step(self) -> None:
        """Returns once no rank is too far behind."""
        if self._store:
            self._store.pushpull("steps", torch.zeros(1))

    def close(self) -> None:
        store, self._store = self._store, None
        if store:
            store.close()
