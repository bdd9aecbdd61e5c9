"""Connects ranks that can share memory: they pass descriptors, and watch each other's processes.

Sharing is proved, never guessed from host names: rank 0 listens on an abstract Unix socket, and a rank that
reaches it, as the same user, can be handed memory. Once all have joined, nothing listens.
"""

import os
import secrets
import select
import socket
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

from paceline.errors import PeerError
from paceline.shm.atomics import SUPPORTED

if TYPE_CHECKING:
    from paceline.cluster.meeting import Meeting

_RANK = struct.Struct("i")


class Neighbours:
    """The ranks of one host. `links` join rank 0 to each of the others."""

    def __init__(self, links: Sequence[socket.socket], processes: Sequence[int]) -> None:
        self._links = links
        # A pidfd signals the very process's end; a socket stays open in its forked children.
        self._processes = processes

    @classmethod
    def connect(cls, meeting: "Meeting") -> "Neighbours | None":
        """Called by all ranks. None on all of them, unless every one can share memory with rank 0."""
        own = _watch_self()
        with (
            socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            if own is not None
            else socket.socket() as link
        ):
            name = f"paceline-{secrets.token_hex(16)}"
            if own is not None and meeting.rank == 0:
                link.bind(f"\0{name}")
                link.listen(socket.SOMAXCONN)
            name = meeting.exchange(name)[0]
            joined = own is not None and (meeting.rank == 0 or _join(link, name, meeting.rank, own))
            if not all(meeting.exchange(joined)) or own is None:
                if own is not None:
                    os.close(own)
                return None
            if meeting.rank == 0:
                return cls._admit(link, meeting.size, own)
            os.close(own)
            return cls([link.dup()], [_receive(link, meeting.names[0]) for _ in range(meeting.size)])

    @classmethod
    def _admit(cls, listener: socket.socket, size: int, own: int) -> "Neighbours":
        links, processes = [], {0: own}
        while len(processes) < size:
            link, _ = listener.accept()
            if not is_same_user(link):
                link.close()
                continue
            rank, (process,), _, _ = socket.recv_fds(link, _RANK.size, 1, socket.MSG_CMSG_CLOEXEC)
            processes[_RANK.unpack(rank)[0]] = process
            links.append(link)
        neighbours = cls(links, [processes[rank] for rank in range(size)])
        for process in neighbours._processes:
            neighbours.hand_out(process)
        return neighbours

    def hand_out(self, descriptor: int) -> None:
        """On rank 0: give every other rank a copy. A rank that has died is left for the next wait to name."""
        for link in self._links:
            try:
                socket.send_fds(link, [b"."], [descriptor])
            except ConnectionError:
                continue

    def receive(self, giver: int) -> int:
        """On the other ranks: the next descriptor that rank 0, known to users as `giver`, handed out."""
        return _receive(self._links[0], giver)

    def has_ended(self, rank: int) -> bool:
        poll = select.poll()
        poll.register(self._processes[rank], select.POLLIN)
        return bool(poll.poll(0))

    def close(self) -> None:
        for link in self._links:
            link.close()
        for process in self._processes:
            os.close(process)
        self._links = self._processes = ()


def is_enabled() -> bool:
    return SUPPORTED and os.environ.get("PACELINE_SHM") != "0"


def _watch_self() -> int | None:
    if not is_enabled():
        return None
    try:
        return os.pidfd_open(os.getpid())
    except (AttributeError, OSError):  # Linux before 5.3, or a sandbox.
        return None


def _join(link: socket.socket, name: str, rank: int, own: int) -> bool:
    try:
        link.connect(f"\0{name}")
        return is_same_user(link) and socket.send_fds(link, [_RANK.pack(rank)], [own]) > 0
    except OSError:
        return False


def is_same_user(link: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user == os.geteuid()


def _receive(link: socket.socket, giver: int) -> int:
    message, descriptors, _, _ = socket.recv_fds(link, 1, 1, socket.MSG_CMSG_CLOEXEC)
    if not message:
        raise PeerError(f"rank {giver} died while it was handing out shared memory.", giver)
    if not descriptors:
        raise OSError("Shared memory could not be received: this process has too many open files.")
    return descriptors[0]
