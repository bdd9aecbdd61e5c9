"""Connects ranks that can share memory: they pass descriptors, and watch each other's processes.

Sharing is proved, never guessed from host names: each rank listens on an abstract Unix socket, and joins the
first one that it can reach as the same user. Once all have joined, nothing listens.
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
from paceline.shm.atomics import SUPPORTED

if TYPE_CHECKING:
    from paceline.cluster.rendezvous import Rendezvous

_RANK = struct.Struct("i")


class LocalPeers:
    """The ranks of one host. They count from 0 here, and `links` join the first to the others."""

    def __init__(self, links: Sequence[socket.socket], processes: Sequence[int]) -> None:
        self._links = links
        # A pidfd signals the very process's end; a socket stays open in its forked children.
        self._processes = processes

    @classmethod
    def connect(cls, meeting: "Rendezvous") -> tuple["LocalPeers | None", list[list[int]]]:
        """Called by all ranks: this one's neighbours, if it can share memory; and every host's ranks."""
        own, rank, label = _watch_self(), meeting.rank, os.environ.get("PACELINE_HOST", "")
        with contextlib.ExitStack() as stack:
            name, first = f"paceline-{secrets.token_hex(16)}", rank
            if own is not None:
                stack.callback(os.close, own)
                listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
                listener.bind(f"\0{name}")
                listener.listen(socket.SOMAXCONN)
            doors = meeting.exchange((own is not None and name, label))
            for earlier, (door, there) in enumerate(doors[:rank]):
                if own is not None and door and there == label and (joined := _join(door, rank, own)):
                    link, first = stack.enter_context(joined), earlier
                    break
            firsts = meeting.exchange(first)
            hosts = [[r for r, each in enumerate(firsts) if each == leader] for leader in sorted(set(firsts))]
            if own is None:
                return None, hosts
            ranks = next(ranks for ranks in hosts if rank in ranks)
            if first == rank:
                return cls._admit(listener, ranks, os.dup(own)), hosts
            processes = [_receive(link, meeting.names[first]) for _ in ranks]
            with contextlib.suppress(ConnectionError):
                link.send(b".")
            return cls([link.dup()], processes), hosts

    @classmethod
    def _admit(cls, listener: socket.socket, ranks: Sequence[int], own: int) -> "LocalPeers":
        links, processes = [], {ranks[0]: own}
        while len(processes) < len(ranks):
            link, _ = listener.accept()
            if not is_same_user(link):
                link.close()
                continue
            message, (process,) = receive_with_descriptor(link, _RANK.size)
            processes[_RANK.unpack(message)[0]] = process
            links.append(link)
        # One rank at a time: Linux lets a user have only as many descriptors in flight as open files.
        for link in links:
            with contextlib.suppress(ConnectionError):
                for rank in ranks:
                    socket.send_fds(link, [b"."], [processes[rank]])
                link.recv(1)
        return cls(links, [processes[rank] for rank in ranks])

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


def _join(name: str, rank: int, own: int) -> socket.socket | None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link, contextlib.suppress(OSError):
        link.connect(f"\0{name}")
        if is_same_user(link) and socket.send_fds(link, [_RANK.pack(rank)], [own]):
            return link.dup()
    return None


def is_same_user(link: socket.socket) -> bool:
    _, user, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user == os.geteuid()


def receive_with_descriptor(link: socket.socket, nbytes: int) -> tuple[bytes, list[int]]:
    """A message, and its descriptor if it has one, which no program that this process runs will inherit."""
    message, descriptors, _, _ = socket.recv_fds(link, nbytes, 1)
    for descriptor in descriptors:  # `recv_fds` does not pass on its flags, such as MSG_CMSG_CLOEXEC.
        os.set_inheritable(descriptor, False)
    return message, descriptors


def _receive(link: socket.socket, giver: int) -> int:
    message, descriptors = receive_with_descriptor(link, 1)
    if not message:
        raise PeerError(f"rank {giver} died while it was handing out shared memory.", giver)
    if not descriptors:
        raise OSError("Shared memory could not be received: this process has too many open files.")
    return descriptors[0]
