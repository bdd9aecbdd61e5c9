"""Ranks that have nothing in common yet but a `torch.distributed` store."""

import copy
import json
import secrets
import socket
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch.distributed as dist

from paceline.cluster import address
from paceline.cluster.deadline import Deadline

SET_UP = "the set-up of a process group"

_Usher = Callable[[Iterable[int]], None]


class Rendezvous:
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
        self._porch = dist.PrefixStore(f"paceline/{zlib.crc32(repr(names).encode())}", store)
        self.store = self._porch  # From the first exchange on, a part of it that is this meeting's alone.
        self._exchanges, self._lost, self._root = 0, lost, store
        self.places: list[tuple[str, str]] = []  # Each rank's host name and address, once located.
        self.remote: dict[int, str] = {}  # How messages show where a rank of the job is, if elsewhere.

    def among(self, ranks: Sequence[int]) -> "Rendezvous":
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

    def patience(self, call: str, timeout: float | None = None) -> Deadline:
        return Deadline(self.names[self.rank], call, self.timeout if timeout is None else timeout)

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's JSON value, by rank. Polls, because a wait in the store is deaf to Ctrl-C."""
        patience = self.patience(SET_UP)
        usher = None if self._exchanges else self._enter(patience)
        self._exchanges += 1
        keys = [f"{self._exchanges}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], json.dumps(value))
        self._await(dict(enumerate(keys)), patience, usher)
        return [json.loads(found) for found in self.store.multi_get(keys)]

    def _enter(self, patience: Deadline) -> _Usher | None:
        """Find keys of this meeting's own. On rank 0, returns what shows missing ranks the way there.

        A store outlives restarts and destroyed groups, and torchrun's hosts do not agree on how many there
        were. So each rank asks under a random name, and believes only an answer to that.
        """
        porch, name, answered = self._porch, secrets.token_hex(8), set[str]()

        def usher(ranks: Iterable[int]) -> None:
            for ask in (f"asks/{rank}" for rank in ranks):
                if porch.check([ask]) and (asker := porch.get(ask).decode()) not in answered:
                    porch.set(f"answers/{asker}", name)
                    answered.add(asker)

        if self.rank:
            porch.set(f"asks/{self.rank}", name)
            self._await({0: f"answers/{name}"}, patience, None)
            name = porch.get(f"answers/{name}").decode()
        self.store = dist.PrefixStore(name, porch)
        return None if self.rank else usher

    def _await(self, missing: dict[int, str], patience: Deadline, usher: _Usher | None) -> None:
        """Until these ranks have set these keys."""
        pause = 0.0005
        while not self.store.check(list(missing.values())):
            time.sleep(pause)
            pause = min(1.5 * pause, 0.05)
            loss = self._lost([self.names[rank] for rank in missing], SET_UP) if self._lost else None
            if not (missing := {rank: key for rank, key in missing.items() if not self.store.check([key])}):
                return
            if loss:
                raise loss
            if usher:
                usher(missing)
            patience.check(self.names[rank] for rank in missing)
