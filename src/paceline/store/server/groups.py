"""The workers who push and wait together, and the keys that they see."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from paceline.errors import PeerError
from paceline.store.protocol import Failure, Hello, Key, Request
from paceline.store.rules import Rules
from paceline.store.server.backlog import Backlog
from paceline.store.server.shard import Shard

if TYPE_CHECKING:
    from paceline.store.server.rounds import Rounds


class Caller(Protocol):
    """One connection of a client."""

    member: "Member | None"

    def answer(self, number: int, outcome: Any) -> None:
        """`outcome` is an error, a result, or a `Producer` to call when the answer can be sent."""

    def hang_up(self) -> None: ...


class Space:
    """`rules` are the optimizers as anyone last set them. `waiting` holds requests to be looked at again."""

    def __init__(self, index: int, servers: int) -> None:
        self.index, self.servers = index, servers
        self.shards: dict[Key, Shard] = {}
        self.rules = Rules()
        self.crews: list[Crew] = []
        self.waiting: deque[tuple[Caller, int, Request]] = deque()


class Crew:
    """`rules` serve where no worker of a round has set its own: the space's, then those of leavers."""

    def __init__(self, space: Space, hello: Hello) -> None:
        self.space, self.hello, self.size = space, hello, hello.size
        self.members: dict[int, Member] = {}
        self.active = list(range(self.size))  # With those who have yet to arrive.
        self.sums = hello.is_sync and self.size > 1
        self.staleness = 0 if hello.is_sync else hello.staleness
        self.rules = Rules(space.rules)
        self.rounds: dict[Key, Rounds] = {}
        self.failure: Exception | None = None

    def present(self) -> Iterator["Member"]:
        return (member for member in self.members.values() if not member.is_gone)

    def loss(self) -> PeerError | None:
        """The first worker who went without finishing."""
        lost = (PeerError(f"rank {r} {m.failure}.", r) for r, m in self.members.items() if m.failure)
        return next(lost, None)

    def takes(self, hello: Hello) -> bool:
        """Each rank's n-th client joins the n-th crew. In async mode, one may take a lost worker's place."""
        own, holder = self.hello, self.members.get(hello.rank)
        if hello.crew is not None or own.crew is not None:
            return hello.crew == own.crew
        is_alike = (own.size, own.is_sync, own.staleness) == (hello.size, hello.is_sync, hello.staleness)
        return is_alike and not self.failure and (not holder or bool(holder.failure and not own.is_sync))

    def is_over(self) -> bool:
        return not any(self.present()) and (not self.active or self.loss() is not None)


class Member:
    """One client. `applied` is the sequence number of its last change, so that a retry is applied once."""

    def __init__(self, crew: Crew, hello: Hello, folder: Path | None) -> None:
        self.crew, self.hello, self.rank = crew, hello, hello.rank
        self.caller: Caller | None = None
        self.applied = self.barriers = 0
        self.is_gone = False
        self.failure: str | None = None
        self.refusals: dict[int, Failure] = {}
        self.rules = Rules()
        self.backlog = Backlog(folder)
