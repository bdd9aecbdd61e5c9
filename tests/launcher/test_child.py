"""The control channel to a child process, with children that load no torch."""

import os
import signal
import socket
import textwrap

import psutil
import pytest
from support.waiting import eventually

from paceline.launcher.child import ChildProcess, ControlChannel


class Echo(ChildProcess):
    """Sends its child one message, and keeps all that comes back."""

    def __init__(self, module, environment, message):
        self.received = []
        self._message = message
        super().__init__(module, environment)

    def communicate(self, channel):
        channel.send(self._message)
        while True:
            self.received.append(channel.recv())


@pytest.fixture
def start(tmp_path):
    """Starts a child whose `main` has received `message`, and goes on with the given code."""
    children = []

    def start(code, message=None):
        (tmp_path / "program.py").write_text(
            "import os, subprocess, time\n"
            "from paceline.launcher.child import LauncherConnection\n"
            "def main():\n"
            "    launcher = LauncherConnection.open()\n"
            "    message = launcher.recv()\n" + textwrap.indent(textwrap.dedent(code), "    ")
        )
        children.append(Echo("program", os.environ | {"PYTHONPATH": str(tmp_path)}, message))
        return children[-1]

    yield start
    for child in children:
        child.process.kill()
        child.process.wait()
        child.disconnect()


def test_all_that_a_child_sent_before_its_exit_is_read(start):
    large = os.urandom(8 << 20)
    child = start("launcher.send(message); launcher.send('last'); os._exit(3)", large)
    assert child.process.wait() == 3
    child.disconnect()
    assert child.received == [large, "last"]


def test_a_child_and_its_own_children_end_when_the_channel_closes(start):
    code = """
    launcher.exit_with_launcher()
    launcher.send(subprocess.Popen(["sleep", "1000"]).pid)
    time.sleep(1000)
    """
    child = start(code)
    grandchild = psutil.Process(*eventually(lambda: child.received))
    child.disconnect()
    assert child.process.wait(30) == -signal.SIGKILL
    eventually(lambda: not grandchild.is_running() or grandchild.status() == psutil.STATUS_ZOMBIE)


def test_the_channel_reaches_neither_forks_nor_programs_that_the_child_starts(start):
    code = """
    import sys
    path = f"/proc/self/fd/{sys.argv[1]}"
    if not os.fork():
        os._exit(os.path.exists(path))
    launcher.send([os.path.exists(path), os.wait()[1] != 0, os.system(f"test -e {path}") == 0])
    """
    child = start(code)
    assert eventually(lambda: child.received) == [[True, False, False]]


def test_a_default_timeout_for_sockets_does_not_end_the_channel(start):
    socket.setdefaulttimeout(0.001)
    try:
        child = start("time.sleep(0.1); launcher.send(message)", "late")
    finally:
        socket.setdefaulttimeout(None)
    assert eventually(lambda: child.received) == ["late"]


def test_a_send_to_a_process_that_has_gone_raises_no_sigpipe():
    own_end, other_end = socket.socketpair()
    other_end.close()
    received = []
    usual = signal.signal(signal.SIGPIPE, lambda *_: received.append(True))  # By default it would be fatal.
    try:
        with own_end, pytest.raises(OSError):
            ControlChannel(own_end).send("start")
    finally:
        signal.signal(signal.SIGPIPE, usual)
    assert not received
