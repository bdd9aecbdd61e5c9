"""How the ranks of a new group exchange set-up data, while all they share is a `torch.distributed` store."""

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
from paceline.util.retry import backoff

SET_UP = "the set-up of a process group"  # What messages call a wait in a rendezvous.


class Rendezvous:
    """One rank's part in setting up a group: who the ranks are, and an all-gather through their store.

    A store outlives restarts and destroyed groups, and torchrun's hosts do not agree on how many of those
    there were. So in the first exchange rank 0 draws a random prefix for the group's keys. Each other rank
    asks for it under a random name, and believes only an answer to that name.

    Args:
        store: A store that all the ranks can reach.
        rank: This process's rank in the group.
        global_ranks: Each rank's rank in the whole job, which is what messages show.
        timeout: The seconds after which a wait for other ranks fails.
        find_failure: Given the global ranks that are waited for and the call, the error to raise if another
            group knows that one of them is gone.

    Attributes:
        store: From the first exchange on, the part of the store that is this group's alone.
        places: Each rank's host name and address, once `locate` has run.
        remote: By global rank, the words " on host (address)" for each rank on another host.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        global_ranks: Sequence[int],
        timeout: float,
        find_failure: Callable[[Iterable[int], str], Exception | None] | None = None,
    ) -> None:
        self.rank = rank
        self.size = len(global_ranks)
        self.global_ranks = global_ranks
        self.timeout = timeout
        self.places: list[tuple[str, str]] = []
        self.remote: dict[int, str] = {}
        self._find_failure = find_failure
        self._root_store = store
        self._bootstrap_store = dist.PrefixStore(f"paceline/{zlib.crc32(repr(global_ranks).encode())}", store)
        self.store = self._bootstrap_store
        self._exchange_count = 0
        self._prefix = ""
        self._answered_requests: set[str] = set()

    def subgroup(self, ranks: Sequence[int]) -> "Rendezvous":
        """The view of some of these ranks as a group. They have met already, and exchange nothing more."""
        subgroup = copy.copy(self)
        subgroup.rank = ranks.index(self.rank)
        subgroup.size = len(ranks)
        subgroup.global_ranks = [self.global_ranks[rank] for rank in ranks]
        return subgroup

    def locate(self) -> str:
        """Called by all ranks: exchange their host names and addresses. Returns this rank's address."""
        store = self._root_store
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        own = address.for_other_hosts(getattr(store, "host", None))
        own = address.learn_from_peers(own, self.exchange(own))
        self.places = self.exchange((socket.gethostname(), own))
        self.remote = {
            global_rank: f" on {hostname} ({ip})"
            for global_rank, (hostname, ip) in zip(self.global_ranks, self.places, strict=True)
            if ip != own
        }
        return own

    def deadline(self, call: str, timeout: float | None = None) -> Deadline:
        """The deadline of a wait in `call` that starts now. By default it has the group's timeout."""
        return Deadline(self.global_ranks[self.rank], call, self.timeout if timeout is None else timeout)

    def exchange(self, value: Any) -> list[Any]:
        """Called by all ranks: all-gather a value that JSON can hold, and return the values by rank."""
        deadline = self.deadline(SET_UP)
        is_first = self._exchange_count == 0
        if is_first:
            self._prefix = secrets.token_hex(8) if self.rank == 0 else self._request_prefix(deadline)
            self.store = dist.PrefixStore(self._prefix, self._bootstrap_store)
        self._exchange_count += 1
        keys = [f"{self._exchange_count}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], json.dumps(value))
        self._wait_for_keys(dict(enumerate(keys)), deadline, assigns_prefix=is_first and self.rank == 0)
        return [json.loads(found) for found in self.store.multi_get(keys)]

    def _request_prefix(self, deadline: Deadline) -> str:
        request = secrets.token_hex(8)
        self._bootstrap_store.set(f"asks/{self.rank}", request)
        self._wait_for_keys({0: f"answers/{request}"}, deadline)
        return self._bootstrap_store.get(f"answers/{request}").decode()

    def _assign_prefix(self, ranks: Iterable[int]) -> None:
        """On rank 0: answer these ranks' requests. One may be stale, and be replaced by its rank later."""
        for rank in ranks:
            if not self._bootstrap_store.check([f"asks/{rank}"]):
                continue
            request = self._bootstrap_store.get(f"asks/{rank}").decode()
            if request not in self._answered_requests:
                self._bootstrap_store.set(f"answers/{request}", self._prefix)
                self._answered_requests.add(request)

    def _wait_for_keys(
        self, missing: dict[int, str], deadline: Deadline, assigns_prefix: bool = False
    ) -> None:
        """Wait until these ranks have set these keys. It polls, since the store's own wait ignores Ctrl-C."""
        delays = backoff(0.0005, 0.05)
        while not self.store.check(list(missing.values())):
            time.sleep(next(delays))
            # Asked before the store is: a rank that set its key and then left has not failed this wait.
            failure = None
            if self._find_failure:
                failure = self._find_failure([self.global_ranks[rank] for rank in missing], SET_UP)
            missing = {rank: key for rank, key in missing.items() if not self.store.check([key])}
            if not missing:
                return
            if failure:
                raise failure
            if assigns_prefix:
                self._assign_prefix(missing)
            deadline.check(self.global_ranks[rank] for rank in missing)
