"""Connects the ranks that can share memory, so that they can pass descriptors and watch each other.

Sharing is proved, never guessed from host names: each rank listens on an abstract Unix socket, and joins the
lowest rank that it can reach as the same user, which is its host's leader. Once all have joined, nothing
listens.
"""

import contextlib
import os
import secrets
import select
import socket
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

from paceline.errors import PeerError
from paceline.shm import fd_passing
from paceline.shm.atomics import SUPPORTED
from paceline.shm.fd_passing import is_same_user  # noqa: F401

if TYPE_CHECKING:
    from paceline.cluster.rendezvous import Rendezvous

_RANK = struct.Struct("i")


def is_enabled() -> bool:
    """Whether this process may use shared memory: the platform allows it, and `PACELINE_SHM` is not 0."""
    return SUPPORTED and os.environ.get("PACELINE_SHM") != "0"


class LocalPeers:
    """The ranks of one host, numbered from 0. Rank 0 is the leader.

    Args:
        connections: The leader's to each other rank, or another rank's one to the leader.
        processes: A pidfd for each rank. It signals the end of that very process, whereas a socket stays
            open in forked children.
    """

    def __init__(self, connections: Sequence[socket.socket], processes: Sequence[int]) -> None:
        self._connections = connections
        self._processes = processes

    @classmethod
    def connect(cls, rendezvous: "Rendezvous") -> tuple["LocalPeers | None", list[list[int]]]:
        """Group the ranks by host. Every rank must call this.

        Returns:
            This rank's peers, or None if it cannot share memory; and the ranks of every host.
        """
        rank = rendezvous.rank
        label = os.environ.get("PACELINE_HOST", "")
        pidfd = _own_pidfd()
        with contextlib.ExitStack() as stack:
            name = secrets.token_hex(16)
            if pidfd is not None:
                stack.callback(os.close, pidfd)
                listener = stack.enter_context(fd_passing.listen(name))
            listeners = rendezvous.exchange((pidfd is not None and name, label))

            leader = rank
            for other, (other_name, other_label) in enumerate(listeners[:rank]):
                if pidfd is None or not other_name or other_label != label:
                    continue
                if joined := _join(other_name, rank, pidfd):
                    connection = stack.enter_context(joined)
                    leader = other
                    break
            hosts = _group_by_leader(rendezvous.exchange(leader))

            if pidfd is None:
                return None, hosts
            ranks = next(ranks for ranks in hosts if rank in ranks)
            if leader == rank:
                return cls._accept_all(listener, ranks, os.dup(pidfd)), hosts
            processes = [_receive(connection, rendezvous.global_ranks[leader]) for _ in ranks]
            with contextlib.suppress(ConnectionError):
                connection.send(b".")
            return cls([connection.dup()], processes), hosts

    @classmethod
    def _accept_all(cls, listener: socket.socket, ranks: Sequence[int], pidfd: int) -> "LocalPeers":
        """On the leader: collect each rank's pidfd, and send all of them to each."""
        connections = []
        processes = {ranks[0]: pidfd}
        while len(processes) < len(ranks):
            connection = fd_passing.accept(listener)
            message, process = fd_passing.receive(connection, _RANK.size)
            if process is None:
                raise OSError("A rank's process cannot be watched: it died, or too many files are open.")
            [rank] = _RANK.unpack(message)
            processes[rank] = process
            connections.append(connection)
        # One rank at a time: Linux lets a user have only as many descriptors in flight as open files.
        for connection in connections:
            with contextlib.suppress(ConnectionError):
                for rank in ranks:
                    fd_passing.send(connection, processes[rank])
                connection.recv(1)
        return cls(connections, [processes[rank] for rank in ranks])

    def hand_out(self, descriptor: int) -> None:
        """On the leader: send every other rank a copy. A rank that has died is left for the next wait."""
        for connection in self._connections:
            with contextlib.suppress(ConnectionError):
                fd_passing.send(connection, descriptor)

    def receive(self, leader: int) -> int:
        """On the other ranks: the leader's next descriptor. `leader` is its global rank, for errors."""
        return _receive(self._connections[0], leader)

    def has_ended(self, rank: int) -> bool:
        """Whether the process of a rank of this host has ended."""
        poll = select.poll()
        poll.register(self._processes[rank], select.POLLIN)
        return bool(poll.poll(0))

    def close(self) -> None:
        """Close the connections and the pidfds."""
        for connection in self._connections:
            connection.close()
        for process in self._processes:
            os.close(process)
        self._connections = self._processes = ()


def _own_pidfd() -> int | None:
    """A pidfd of this process, or None if it cannot share memory."""
    if not is_enabled():
        return None
    try:
        return os.pidfd_open(os.getpid())
    except (AttributeError, OSError):  # Linux before 5.3, or a sandbox.
        return None


def _join(name: str, rank: int, pidfd: int) -> socket.socket | None:
    """Connect to another rank's listener, and send it this rank's pidfd. None if it is out of reach."""
    with contextlib.suppress(OSError), fd_passing.connect(name) as connection:
        fd_passing.send(connection, pidfd, _RANK.pack(rank))
        return connection.dup()
    return None


def _group_by_leader(leaders: Sequence[int]) -> list[list[int]]:
    """The ranks of each host, given each rank's leader."""
    return [[rank for rank, own in enumerate(leaders) if own == leader] for leader in sorted(set(leaders))]


def _receive(connection: socket.socket, leader: int) -> int:
    message, descriptor = fd_passing.receive(connection)
    if not message:
        raise PeerError(f"rank {leader} died while it was handing out shared memory.", leader)
    if descriptor is None:
        raise OSError("Shared memory could not be received: this process has too many open files.")
    return descriptor
