"""Who a server's clients are: their arrival, their return after a lost connection, and their end."""

from pathlib import Path

from paceline.errors import PeerError
from paceline.store.protocol import Hello, SpecMismatch
from paceline.store.server.groups import Crew, Member, Space

SHARED_SPACE = ""  # That of all clients who name their servers. Any other ends with its workers.


class Roster:
    def __init__(self, folder: Path | None) -> None:
        self.spaces: dict[str, Space] = {}
        self.members: dict[str, Member] = {}
        self.folder = folder

    def returning(self, hello: Hello, acknowledged: int) -> Member:
        member = self.members.get(hello.client)
        if member is None:
            raise PeerError(
                "it no longer knows this client: it was restarted without its data, or gave it up"
            )
        if member.applied < acknowledged:
            lost = f"this client's requests {member.applied + 1} to {acknowledged}"
            raise PeerError(f"it came back with older data, which lacks the changes among {lost}")
        if member.failure:
            raise PeerError(f"it has given this client up: rank {member.rank} {member.failure}")
        return member

    def check(self, hello: Hello) -> None:
        if hello.rank >= hello.size or hello.index >= hello.servers:
            raise ValueError(f"There is no rank {hello.rank} among {hello.size} workers.")
        space = self.spaces.get(hello.space)
        if (
            space
            and (space.shards or space.crews)
            and (space.index, space.servers) != (hello.index, hello.servers)
        ):
            raise SpecMismatch(
                f"This is server {space.index + 1} of {space.servers}, but was named as {hello.index + 1} of "
                f"{hello.servers}. Name the same servers in the same order, or move the keys to others with "
                "paceline.save and paceline.load."
            )
        if not space:
            return
        if crew := next((crew for crew in space.crews if crew.takes(hello)), None):
            if hello.crew is not None and (crew.size != hello.size or hello.rank in crew.members):
                raise ValueError(f"These {crew.size} workers have no free place for a rank {hello.rank}.")
            return
        if (rival := self._rival(space, hello)) and rival.caller and hello.is_sync:
            raise ValueError(f"Another client is already rank {hello.rank} of {hello.size} on this server.")

    def admit(self, hello: Hello) -> Member:
        space = self.spaces.setdefault(hello.space, Space(hello.index, hello.servers))
        space.index, space.servers = hello.index, hello.servers
        crew = next((crew for crew in space.crews if crew.takes(hello)), None)
        if crew is None:
            space.crews.append(crew := Crew(space, hello))
        if before := crew.members.get(hello.rank):
            del self.members[before.hello.client]
            for rounds in crew.rounds.values():
                rounds.sent[hello.rank] = (
                    rounds.floor() // rounds.blocks * rounds.blocks if rounds.blocks else 0
                )
                rounds.open.pop(hello.rank, None)
            crew.active.append(hello.rank)
        member = crew.members[hello.rank] = self.members[hello.client] = Member(crew, hello, self.folder)
        member.barriers = before.barriers if before else 0
        return member

    def dismiss(self, member: Member, failure: str | None) -> None:
        """A worker who has finished leaves the rounds. One who has not makes their sums unknowable."""
        crew, space = member.crew, member.crew.space
        is_midway = any(
            member.rank in r.open or r.sent[member.rank] % (r.blocks or 1) for r in crew.rounds.values()
        )
        member.is_gone, member.failure = (
            True,
            failure or ("left in the middle of a push" if is_midway else None),
        )
        crew.active.remove(member.rank)
        crew.rules.update(member.rules)
        if member.failure and crew.sums:
            crew.failure = crew.failure or crew.loss()
        for key in [key for key, shard in space.shards.items() if shard.filler is member]:
            del space.shards[key]
        for rounds in crew.rounds.values():
            rounds.advance()
        if crew.is_over():
            space.crews.remove(crew)
            crew.rounds.clear()
            for each in crew.members.values():
                each.backlog.close()
                del self.members[each.hello.client]
            if member.hello.space != SHARED_SPACE and not space.crews:
                del self.spaces[member.hello.space]
                space.shards.clear()

    def release(self) -> None:
        """Free all values now. They are in cycles, which the collector may leave for long."""
        for space in self.spaces.values():
            space.shards.clear()
            for crew in space.crews:
                crew.rounds.clear()

    def _rival(self, space: Space, hello: Hello) -> Member | None:
        crews = (crew for crew in space.crews if crew.sums and crew.size == hello.size and not crew.failure)
        holders = (each for crew in crews if crew.hello.crew is hello.crew is None for each in crew.present())
        return next((each for each in holders if each.rank == hello.rank), None)
