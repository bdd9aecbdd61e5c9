"""Passing a channel to another process as a handle, and what becomes of channels when a process exits."""

import logging
import multiprocessing.util
import secrets

import msgspec

from paceline.cluster import exits
from paceline.csp.channels.core import refs
from paceline.csp.channels.core.backend import ChannelBackend
from paceline.csp.channels.core.leases import LeasePool, sharing_lock
from paceline.csp.channels.core.refs import ChannelHandle, ChannelRef
from paceline.csp.channels.local import LocalBackend
from paceline.csp.channels.remote.backend import RemoteBackend
from paceline.csp.channels.remote.client import running_clients
from paceline.csp.channels.server import ChannelServer
from paceline.csp.channels.shm import fd_server
from paceline.csp.channels.shm.backend import ShmBackend
from paceline.shm import peers

logger = logging.getLogger(__name__)

_MAX_FALLBACK_FD_SERVERS = 8

_servers = LeasePool(lambda: ChannelServer(redeem))
_kept_at_exit: list[ChannelRef] = []


def issue(ref: ChannelRef, container: ChannelBackend | None = None) -> ChannelHandle:
    """A pinned handle to a channel, which moves into shared memory if it can.

    Args:
        container: The shared channel that the handle is sent on. If this process exits before the handle
            is redeemed, a holder of either channel keeps it.
    """
    serial = secrets.randbits(62) + 1
    backend = ref.backend
    if type(backend) is RemoteBackend:
        handle = msgspec.structs.replace(backend.handle, serial=serial)
        backend.pin(handle)
        return handle
    shared = move_to_shared_memory(ref) if peers.is_enabled() else None
    fd_servers = _fd_servers_for(shared, container) if shared else ()
    handle = ref.handle(serve(ref), fd_servers, serial)
    ref.pin(handle, container)
    return handle


def redeem(handle: ChannelHandle) -> ChannelRef:
    """This process's reference to a handle's channel: in shared memory if that can be had, or else remote."""
    ref = refs.by_name.get(handle.name)
    if ref and handle.serial in ref.pins:
        ref.unpin(handle.serial)
        return ref
    if ref and not handle.serial:
        return ref
    if peers.is_enabled() and (attached := fd_server.fetch(handle)):
        return attached
    with sharing_lock:
        ref = refs.by_name.get(handle.name) or ChannelRef.from_handle(handle, RemoteBackend(handle))
    logger.debug("Channel %s is reached through its server at %s.", handle.name, handle.address)
    backend = ref.backend
    if type(backend) is not RemoteBackend or backend.address != handle.address:
        backend = RemoteBackend(handle)  # The channel is held here already. This only unpins the handle.
    backend.redeem(handle)
    return ref


def serve(ref: ChannelRef) -> str:
    """Let other hosts reach a channel of this one. Returns the server's address."""
    ref.server = ref.server or _servers.lease()
    return ref.server.resource.address


def move_to_shared_memory(ref: ChannelRef) -> ShmBackend | None:
    """The channel's backend in shared memory, which is made if need be. None for a remote channel."""
    with sharing_lock:
        backend = ref.backend
        if type(backend) is LocalBackend:
            if not backend.successor:  # It has one in mid-move, if a value in it holds the channel.
                shared = ShmBackend.create(ref.capacity, fd_server.fd_servers.lease)
                shared.join()
                backend.move_into(shared)
                ref.backend = shared
                logger.debug("Channel %s has moved into shared memory.", ref.name)
            backend = backend.successor or backend
        return backend if type(backend) is ShmBackend else None


def _fd_servers_for(shared: ShmBackend, container: ChannelBackend | None) -> tuple[int, ...]:
    """This process's descriptor server, and then those that could take over from it."""
    fallbacks = container.other_fd_servers() if type(container) is ShmBackend else []
    fallbacks += shared.other_fd_servers()
    own = shared.fd_server
    assert own is not None
    return own, *list(dict.fromkeys(fallbacks))[:_MAX_FALLBACK_FD_SERVERS]


def register_exit_hooks(_: object = None) -> None:
    """Arrange for `_leave_channels` when this process exits.

    `multiprocessing` runs these finalizers in every process, and joins the process's children between the
    two. A process that fails leaves before that, since its children may be waiting for it. One that ends
    well leaves afterwards, since they may still need its server. `ExitHook` would run both before.
    """
    multiprocessing.util.Finalize(None, _leave_channels, kwargs={"if_clean": False}, exitpriority=0)
    multiprocessing.util.Finalize(None, _leave_channels, kwargs={"if_clean": True}, exitpriority=-1)


def _leave_channels(if_clean: bool) -> None:
    """Pass on what other holders still need from this process, and tell them how it ended."""
    is_clean = exits.is_clean(exits.uncaught())
    if is_clean != if_clean:
        return
    _kept_at_exit.extend(refs.live_values(refs.by_name))  # To be collected would count as leaving cleanly.
    shared = {ref: backend for ref in _kept_at_exit if type(backend := ref.backend) is ShmBackend}
    for ref, backend in shared.items():
        for pin in list(ref.pins.values()):
            fd_server.transfer_ownership(pin.handle, backend)
    for server in {ref.server.resource for ref in _kept_at_exit if ref.server}:
        server.hand_over()
    if is_clean:
        for backend in shared.values():
            backend.mark_clean_exit()
        for client in list(running_clients):
            client.finish()
    else:
        for backend in shared.values():
            backend.mark_failed()
