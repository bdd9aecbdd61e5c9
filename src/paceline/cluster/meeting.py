"""Ranks that have nothing in common yet but a `torch.distributed` store."""

import json
import os
import time
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from paceline.cluster.patience import Patience


class Meeting:
    """`names[r]` is the rank in the whole job of rank r here, which is what messages show."""

    def __init__(self, store: dist.Store, rank: int, names: Sequence[int], timeout: float) -> None:
        self.rank, self.size, self.names, self.timeout = rank, len(names), names, timeout
        # A store outlives restarts and destroyed groups, whose keys must not be taken for this meeting's.
        attempt = dist.PrefixStore(f"paceline/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        self.store = dist.PrefixStore(str(attempt.add(f"meetings/{rank}", 1)), attempt)
        self._exchanges = 0

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's JSON value, by rank. Polls, because a wait in the store is deaf to Ctrl-C."""
        self._exchanges += 1
        keys = [f"{self._exchanges}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], json.dumps(value))
        patience = Patience(self.names[self.rank], "the set-up of a process group", self.timeout)
        missing, pause = dict(zip(self.names, keys, strict=True)), 0.0005
        while not self.store.check(keys):
            time.sleep(pause)
            pause = min(1.5 * pause, 0.05)
            if missing := {name: key for name, key in missing.items() if not self.store.check([key])}:
                patience.check(missing)
        return [json.loads(self.store.get(key)) for key in keys]
