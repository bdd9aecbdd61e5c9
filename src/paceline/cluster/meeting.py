"""Ranks that have nothing in common yet but a `torch.distributed` store."""

import copy
import json
import os
import socket
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch.distributed as dist

from paceline.cluster import address
from paceline.cluster.patience import Patience

SET_UP = "the set-up of a process group"


class Meeting:
    """`names[r]` is the rank in the whole job of rank r here, which is what messages show.

    `lost` gives the error for a wait on some of these names, if another group knows that one is gone.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        names: Sequence[int],
        timeout: float,
        lost: Callable[[Iterable[int], str], Exception | None] | None = None,
    ) -> None:
        self.rank, self.size, self.names, self.timeout = rank, len(names), names, timeout
        # A store outlives restarts and destroyed groups, whose keys must not be taken for this meeting's.
        restart, members = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0), zlib.crc32(repr(names).encode())
        series = dist.PrefixStore(f"paceline/{restart}/{members}", store)
        self.store = dist.PrefixStore(str(series.add(f"meetings/{rank}", 1)), series)
        self._exchanges, self._lost, self._root = 0, lost, store
        self.places: list[tuple[str, str]] = []  # Each rank's host name and address, once located.
        self.remote: dict[int, str] = {}  # How messages show where a rank of the job is, if elsewhere.

    def among(self, ranks: Sequence[int]) -> "Meeting":
        """Some of these ranks, who have met already and exchange nothing more."""
        part = copy.copy(self)
        part.rank, part.size, part.names = ranks.index(self.rank), len(ranks), [self.names[r] for r in ranks]
        return part

    def locate(self) -> str:
        """Called by all ranks: tell each other where they are, and return this one's address."""
        store: Any = self._root
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        own = address.for_other_hosts(getattr(store, "host", None))
        own = address.learn(own, self.exchange(own))
        self.places = self.exchange((socket.gethostname(), own))
        places = zip(self.names, self.places, strict=True)
        self.remote = {name: f" on {host} ({where})" for name, (host, where) in places if where != own}
        return own

    def patience(self, call: str, timeout: float | None = None) -> Patience:
        return Patience(self.names[self.rank], call, self.timeout if timeout is None else timeout)

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's JSON value, by rank. Polls, because a wait in the store is deaf to Ctrl-C."""
        self._exchanges += 1
        keys = [f"{self._exchanges}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], json.dumps(value))
        missing, pause, patience = dict(zip(self.names, keys, strict=True)), 0.0005, self.patience(SET_UP)
        while not self.store.check(keys):
            time.sleep(pause)
            pause = min(1.5 * pause, 0.05)
            loss = self._lost(missing, SET_UP) if self._lost else None
            if missing := {name: key for name, key in missing.items() if not self.store.check([key])}:
                if loss:
                    raise loss
                patience.check(missing)
        return [json.loads(self.store.get(key)) for key in keys]
