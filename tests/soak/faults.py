"""The harm that can be done to an actor. Each lasts as long as its block, and then gives way."""

import contextlib
import os
import signal
import subprocess

import psutil

BRIEF = "pause", "blip"  # Nobody may notice these.
LONG = "stall", "black hole"  # These last until a timeout.

_FILTER = """
table ip soak {
    set cut { type inet_service . inet_service; }
    chain input { type filter hook input priority 0; tcp sport . tcp dport @cut drop; }
}
"""


def prepare():
    """Inside the soak's own namespaces."""
    _run("ip", "link", "set", "lo", "up")
    _run("nft", _FILTER)


def mount(folder, megabytes):
    folder.mkdir(exist_ok=True)
    _run("mount", "--no-mtab", "-t", "tmpfs", "-o", f"size={megabytes}m", "soak", folder)
    return folder


@contextlib.contextmanager
def killed(actor, _disk):
    actor.signal(signal.SIGKILL)
    yield


@contextlib.contextmanager
def stopped(actor, _disk):
    actor.signal(signal.SIGSTOP)
    try:
        yield
    finally:
        actor.signal(signal.SIGCONT)


@contextlib.contextmanager
def severed(actor, _disk):
    """Its connections are reset."""
    pairs = " or ".join(f"( sport = {own} and dport = {other} )" for own, other in _connections(actor))
    _run("ss", "--kill", "--tcp", "--numeric", pairs)
    yield


@contextlib.contextmanager
def silenced(actor, _disk):
    """All that its connections carry is dropped."""
    pairs = ", ".join(f"{own} . {other}, {other} . {own}" for own, other in _connections(actor))
    _run("nft", f"add element ip soak cut {{ {pairs} }}")
    try:
        yield
    finally:
        _run("nft", f"delete element ip soak cut {{ {pairs} }}")


@contextlib.contextmanager
def filled(_actor, disk):
    """Gives a function that also takes whatever has been freed since."""

    def top_up():
        with contextlib.suppress(OSError):
            while True:
                ballast.write(bytes(1 << 20))

    with open(disk / "ballast", "wb", buffering=0) as ballast:
        os.unlink(ballast.name)
        top_up()
        yield top_up


HARMS = {
    "kill": killed,
    "pause": stopped,
    "stall": stopped,
    "sever": severed,
    "blip": silenced,
    "black hole": silenced,
    "full disk": filled,
}


def _connections(actor):
    found = [each for each in psutil.Process(actor.pid).net_connections("tcp4") if each.raddr]
    assert found, f"{actor.name} has no connection to cut."
    return {(each.laddr.port, each.raddr.port) for each in found}


def _run(*words):
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL)
