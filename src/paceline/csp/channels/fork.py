"""Passing channels to a forked child.

The child may use any of the parent's channels, so they all become shared. But a pool's or a DataLoader's
worker that never uses a channel must not count as a holder of it: its death must raise nothing, and its life
must not hide another's death. So the child holds at once only the channels that it was *passed*, and any
other from its first use.
"""

import gc
import multiprocessing.util
import os
import resource
import sys
from collections.abc import Iterable
from multiprocessing.process import BaseProcess
from types import FrameType, FunctionType, ModuleType
from typing import Any

from paceline.csp.channels import selection, sharing
from paceline.csp.channels.core import refs
from paceline.csp.channels.core.leases import sharing_lock
from paceline.csp.channels.core.refs import ChannelHandle, ChannelRef
from paceline.csp.channels.remote.backend import RemoteBackend
from paceline.csp.channels.remote.client import running_clients
from paceline.csp.channels.shm import zero_copy
from paceline.csp.channels.shm.attachment import Registration, ShmAttachment, attachments
from paceline.csp.channels.shm.backend import ShmBackend
from paceline.shm import peers

# The bounds of the search for the channels that a child was passed.
_MAX_DEPTH = 8
_MAX_OBJECTS = 20_000


def install_hooks() -> None:
    """Have every fork and every exit, of this process and its forked children, take care of channels."""
    os.register_at_fork(
        before=_hooks.before, after_in_parent=_hooks.in_parent, after_in_child=_hooks.in_child
    )
    sharing.register_exit_hooks()
    # A child of `multiprocessing` clears its finalizers after the hooks above have run.
    multiprocessing.util.register_after_fork(_hooks, sharing.register_exit_hooks)


class _ForkHooks:
    """The three hooks around a fork, and what the first leaves for the others under `sharing_lock`."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._refs: list[ChannelRef] = []
        self._attachments: list[ShmAttachment] = []  # Received values may keep one whose channel has gone.
        self._registrations: dict[ShmAttachment, Registration] = {}
        self._handles: dict[ChannelRef, ChannelHandle] = {}  # For the channels that the child reaches by TCP.
        self._snapshots: list[zero_copy.PageSnapshot] = []

    def before(self) -> None:
        """Make every channel reachable from another process."""
        sharing_lock.acquire()
        self._refs = refs.live_values(refs.by_name)
        passed = _passed_to_child(self._refs) if self._refs else set()
        # A shared channel takes a descriptor. Past a quarter of the limit, the child connects by TCP.
        max_open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        max_shared = max_open_files // 4 if peers.is_enabled() else 0
        for ref in sorted(self._refs, key=lambda ref: ref not in passed):
            if len(attachments) < max_shared:
                sharing.move_to_shared_memory(ref)
            backend = ref.backend
            if type(backend) is ShmBackend:
                if ref in passed:
                    self._registrations[backend] = backend.register_child()
            elif ref in passed and (backend.address or not max_shared):
                self._handles[ref] = sharing.issue(ref)
            elif type(backend) is RemoteBackend:
                self._handles[ref] = backend.handle
            else:  # Not `issue`, which would move it into shared memory.
                self._handles[ref] = ref.handle(sharing.serve(ref))
        self._attachments = refs.live_values(attachments)
        self._snapshots = zero_copy.snapshot_pages()

    def in_parent(self) -> None:
        """Leave the child's file locks to the child alone."""
        for registration in self._registrations.values():
            os.close(registration.descriptor)
        self._reset()
        sharing_lock.release()

    def in_child(self) -> None:
        """Drop the parent's servers, clients and pins, and take up the channels as a process of its own."""
        try:
            selection.rng.seed()
            running_clients.clear()
            refs.pinned.clear()
            for ref in self._refs:
                ref.remote_holders = []
                ref.pins = {}
                ref.server = None
            for attachment in self._attachments:
                attachment.reattach_in_child(self._registrations.get(attachment))
            zero_copy.make_private(self._snapshots)
            for ref, handle in self._handles.items():
                ref.backend = backend = RemoteBackend(handle)
                if handle.serial:
                    backend.redeem(handle)
            sharing.register_exit_hooks()
        finally:
            self._reset()
            sharing_lock.release()


_hooks = _ForkHooks()


def _passed_to_child(all_refs: list[ChannelRef]) -> set[ChannelRef]:
    """Those within easy reach of a `multiprocessing` process's target and arguments. Of a bare fork, all."""
    process = _process_being_forked()
    if process is None:
        return set(all_refs)
    found = set()
    seen: set[int] = set()
    level: list[Any] = [process]
    for _ in range(_MAX_DEPTH):
        next_level: list[Any] = []
        for each in level:
            if type(each) is ChannelRef:
                found.add(each)
            elif id(each) not in seen and len(seen) < _MAX_OBJECTS:
                seen.add(id(each))
                next_level.extend(filter(gc.is_tracked, _referents(each)))
        level = next_level
    return found


def _process_being_forked() -> BaseProcess | None:
    """The `Process` that this thread is starting. Fork hooks get no arguments, so the stack tells."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "multiprocessing.popen_fork":
        frame = frame.f_back
    process = frame.f_locals.get("process_obj") if frame else None
    return process if isinstance(process, BaseProcess) else None


def _referents(owner: Any) -> Iterable[Any]:
    """What an object refers to, short of whole modules: a function gives only the globals that it names."""
    kind = type(owner)
    if kind is FunctionType:
        return owner.__closure__, owner.__defaults__, *map(owner.__globals__.get, owner.__code__.co_names)
    if issubclass(kind, type | ModuleType) or (kind in (list, tuple, dict) and len(owner) > _MAX_OBJECTS):
        return ()
    return gc.get_referents(owner)
