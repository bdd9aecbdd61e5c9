"""Several hosts on one machine, for tests and benchmarks: Linux namespaces, joined by a bridge.

The bridge lies in a namespace of its own. No namespace has a name, and none reaches the machine's network.
Each lasts as long as a process that waits for its input to close, so they all go with the process that made
them, however that ends.
"""

import contextlib
import ctypes
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from paceline.errors import Unavailable

INTERFACE = "eth0"
MAX_HOSTS = 64
_SENT_BYTES_COLUMN = 9  # In /proc/net/dev.
_DROP_RULES = """
table bridge paceline {
    set cut { type ifname; }
    chain forward { type filter hook forward priority 0; iifname @cut drop; oifname @cut drop; }
}
"""


class _Namespaces:
    """A network, a host name, mounts and processes of their own. When the first process ends, so do all."""

    def __init__(self) -> None:
        options = ["--net", "--uts", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child"]
        self._init_process = subprocess.Popen(
            ["unshare", *options, "sh", "-c", "echo; read line"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self.pid = self._init_process.pid
        assert self._init_process.stdout
        if not self._init_process.stdout.readline():
            _, errors = self._init_process.communicate()
            raise Unavailable(f"namespaces cannot be made here: {errors.decode()}")

    def command(self, *words: object) -> list[str]:
        """The command line that runs `words` in these namespaces."""
        namespaces = ["--net", "--uts", "--mount", f"--pid=/proc/{self.pid}/ns/pid_for_children"]
        return ["nsenter", f"--target={self.pid}", *namespaces, f"--wd={os.getcwd()}", *map(str, words)]

    def run(self, *words: object, stdin: str = "") -> None:
        """Run a command in these namespaces. Raises `Unavailable` if it fails."""
        done = subprocess.run(self.command(*words), input=stdin, capture_output=True, text=True)
        if done.returncode:
            raise Unavailable(f"{words[0]} failed in a namespace: {done.stderr.strip()}")

    def run_ip(self, commands: Sequence[str]) -> None:
        """Run several commands of `ip` in one process."""
        self.run("ip", "-batch", "-", stdin="\n".join([*commands, ""]))

    def kill(self) -> None:
        """End all the processes in them. Their connections are reset, unless the host is cut off first."""
        if self._init_process.returncode is None:
            self._init_process.communicate()


class VirtualHost(_Namespaces):
    """One host of a `Network`.

    Attributes:
        name: Its host name.
        address: Its IP address on the bridge.
        namespace: The file of its network namespace, for `enter`.
    """

    def __init__(self, number: int) -> None:
        super().__init__()
        self.name = f"host{number}"
        self.address = f"192.0.2.{number + 1}"
        self.namespace = f"/proc/{self.pid}/ns/net"

    def sent(self) -> int:
        """The bytes that its interface has sent, headers included."""
        rows = map(str.split, Path(f"/proc/{self.pid}/net/dev").read_text().splitlines())
        return next(int(row[_SENT_BYTES_COLUMN]) for row in rows if row[0] == f"{INTERFACE}:")


class Network:
    """Virtual hosts on a bridge, as a context manager. It needs root, iproute2 and util-linux.

    As on Debian, each host's own name resolves to 127.0.1.1 there.

    Args:
        hosts: How many.
        gbits: The rate at which each host may send, in Gbit/s. By default there is no limit.

    Raises:
        Unavailable: This machine cannot make namespaces.
    """

    def __init__(self, hosts: int, gbits: float | None = None) -> None:
        if not 1 <= hosts <= MAX_HOSTS:
            raise ValueError(f"A network has from 1 to {MAX_HOSTS} hosts, not {hosts}.")
        self.hosts: list[VirtualHost] = []
        with contextlib.ExitStack() as stack:
            try:
                self._switch = _Namespaces()
            except FileNotFoundError:
                raise Unavailable("unshare is not installed") from None
            stack.callback(self._switch.kill)
            self._switch.run_ip(["link add name bridge up type bridge"])
            for number in range(hosts):
                host = VirtualHost(number)
                stack.callback(host.kill)
                self.hosts.append(host)
            for host in self.hosts:
                self._attach(host, gbits)
                self._set_up_names(host)
            self._stack = stack.pop_all()

    def cut_off(self, host: VirtualHost) -> None:
        """Silently drop all packets to or from a host. This needs nftables."""
        rules = f"{_DROP_RULES}add element bridge paceline cut {{ {host.name} }}"
        self._switch.run("nft", "-f", "-", stdin=rules)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _attach(self, host: VirtualHost, gbits: float | None) -> None:
        port = f"link add name {host.name} up master bridge type veth peer name {INTERFACE} netns {host.pid}"
        # This enters only the switch's network: in its PID namespace, `host.pid` would mean nothing.
        subprocess.run(["nsenter", f"--target={self._switch.pid}", "--net", "ip", *port.split()], check=True)
        host.run_ip(
            ["link set lo up", f"address add {host.address}/24 dev {INTERFACE}", f"link set {INTERFACE} up"]
        )
        if gbits:
            token_bucket = ["tbf", "rate", f"{gbits}gbit", "burst", "256k", "latency", "50ms"]
            host.run("tc", "qdisc", "add", "dev", INTERFACE, "root", *token_bucket)

    def _set_up_names(self, host: VirtualHost) -> None:
        others = [f"{other.address} {other.name}" for other in self.hosts if other is not host]
        files = {
            "/etc/hosts": ["127.0.0.1 localhost", f"127.0.1.1 {host.name}", *others],
            "/etc/nsswitch.conf": ["hosts: files"],  # There is no DNS here.
        }
        host.run("hostname", host.name)
        for path, lines in files.items():
            with tempfile.NamedTemporaryFile("w") as file:  # The mount outlasts the file's name.
                print(*lines, sep="\n", file=file, flush=True)
                host.run("mount", "--no-mtab", "--bind", file.name, path)


def enter(namespace: str) -> None:
    """Move this thread, and those that it starts, to a host's network namespace."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open(namespace) as file:
        if libc.setns(file.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"Cannot enter {namespace}")
    os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE
