"""Hosts made of Linux namespaces, on a bridge that lies in a namespace of its own.

No namespace has a name, and none has a link to the machine's network. Each lasts as long as a process that
waits for its input to close, so they all go with their maker, however that ends.
"""

import contextlib
import ctypes
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from paceline.errors import Unavailable

INTERFACE = "eth0"
MAX_HOSTS = 64
_FILTER = """
table bridge paceline {
    set cut { type ifname; }
    chain forward { type filter hook forward priority 0; iifname @cut drop; oifname @cut drop; }
}
"""


class _Machine:
    """A network, a name, mounts and processes of its own. When its first process ends, so do all."""

    def __init__(self) -> None:
        kinds = "--net", "--uts", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child"
        self._holder = subprocess.Popen(
            ["unshare", *kinds, "sh", "-c", "echo; read line"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self.pid = self._holder.pid
        assert self._holder.stdout
        if not self._holder.stdout.readline():
            raise Unavailable(f"namespaces cannot be made here: {self._holder.communicate()[1].decode()}")

    def command(self, *words: Any) -> list[str]:
        """The command that runs `words` on this machine."""
        processes = f"--pid=/proc/{self.pid}/ns/pid_for_children"
        entry = (
            "nsenter",
            f"--target={self.pid}",
            "--net",
            "--uts",
            "--mount",
            processes,
            f"--wd={os.getcwd()}",
        )
        return [*entry, *map(str, words)]

    def run(self, *words: Any, given: str = "") -> str:
        done = subprocess.run(self.command(*words), input=given, capture_output=True, text=True)
        if done.returncode:
            raise Unavailable(f"{words[0]} failed in a namespace: {done.stderr.strip()}")
        return done.stdout

    def kill(self) -> None:
        """End all its processes. Their connections are reset, unless it is cut off first."""
        if self._holder.returncode is None:
            self._holder.communicate()


class Host(_Machine):
    """`namespace` is the file of its network, for `enter`."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.name, self.address = f"host{number}", f"192.0.2.{number + 1}"
        self.namespace = f"/proc/{self.pid}/ns/net"

    def sent(self) -> int:
        """Bytes that its interface has sent, headers included."""
        lines = map(str.split, Path(f"/proc/{self.pid}/net/dev").read_text().splitlines())
        return next(int(words[9]) for words in lines if words[0] == f"{INTERFACE}:")


class Network:
    """Needs root, iproute2 and util-linux; `cut` needs nftables. With `gbits`, links send at that rate.

    As on Debian, each host's own name resolves to 127.0.1.1 there.
    """

    def __init__(self, hosts: int, gbits: float | None = None) -> None:
        if not 1 <= hosts <= MAX_HOSTS:
            raise ValueError(f"A network has from 1 to {MAX_HOSTS} hosts, not {hosts}.")
        self.hosts: list[Host] = []
        with contextlib.ExitStack() as stack:
            try:
                self._switch = _Machine()
            except FileNotFoundError:
                raise Unavailable("unshare is not installed") from None
            stack.callback(self._switch.kill)
            _configure(self._switch, ["link add name bridge up type bridge"])
            for number in range(hosts):
                self.hosts.append(Host(number))
                stack.callback(self.hosts[-1].kill)
            for host in self.hosts:
                self._plug(host, gbits)
                self._name(host)
            self._stack = stack.pop_all()

    def cut(self, host: Host) -> None:
        """Silently drop all that goes to or from it."""
        self._switch.run(
            "nft", "-f", "-", given=f"{_FILTER}add element bridge paceline cut {{ {host.name} }}"
        )

    def mend(self) -> None:
        self._switch.run("nft", "flush", "ruleset")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _plug(self, host: Host, gbits: float | None) -> None:
        port = f"link add name {host.name} up master bridge type veth peer name {INTERFACE} netns {host.pid}"
        # Outside the switch's own processes, where the host's has a number.
        subprocess.run(["nsenter", f"--target={self._switch.pid}", "--net", "ip", *port.split()], check=True)
        address = f"address add {host.address}/24 dev {INTERFACE}"
        _configure(host, ["link set lo up", address, f"link set {INTERFACE} up"])
        if gbits:
            bucket = "tbf", "rate", f"{gbits}gbit", "burst", "256k", "latency", "50ms"
            host.run("tc", "qdisc", "add", "dev", INTERFACE, "root", *bucket)

    def _name(self, host: Host) -> None:
        others = (f"{other.address} {other.name}" for other in self.hosts if other is not host)
        names = ["127.0.0.1 localhost", f"127.0.1.1 {host.name}", *others]
        host.run("hostname", host.name)
        for name, lines in (("hosts", names), ("nsswitch.conf", ["hosts: files"])):  # There is no DNS here.
            with tempfile.NamedTemporaryFile("w") as file:  # The mount outlasts its name.
                print(*lines, sep="\n", file=file, flush=True)
                host.run("mount", "--no-mtab", "--bind", file.name, f"/etc/{name}")


def enter(namespace: str) -> None:
    """Move this thread, and those that it starts, to a host's network."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open(namespace) as file:
        if libc.setns(file.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"Cannot enter {namespace}")
    os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE


def _configure(machine: _Machine, commands: Sequence[str]) -> None:
    machine.run("ip", "-batch", "-", given="\n".join([*commands, ""]))
