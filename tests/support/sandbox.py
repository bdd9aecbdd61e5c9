"""A machine of a test's own: it has loopback alone, its own /run and /etc/hosts, and ends as a whole."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

PATH = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"], "/usr/sbin", "/sbin"])
_NAMESPACES = ["--net", "--mount", "--uts", "--pid"]
# As the first process of its namespace, it takes all the others with it when its input closes.
_INIT_SCRIPT = """
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # With 127.0.0.1 alone, glibc resolves no names for Slurm.
hostname sandbox
mount -t tmpfs none /run
mount -t tmpfs none /dev/shm
mount --bind "$1" /etc/hosts
echo ready
read -r _
"""


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program, path=PATH)]:
        pytest.skip(f"needs {', '.join(missing)}")


class Sandbox:
    """Runs commands in the namespaces of process `init_pid`, with `folder` as their working directory."""

    def __init__(self, folder, init_pid):
        self.folder = folder
        self.processes = []
        self._init_pid = init_pid
        self.environment = {
            "PATH": PATH,
            "TMPDIR": str(folder),
            "XDG_CONFIG_HOME": str(folder),
            "LANG": "C.UTF-8",
        }
        self.environment |= {
            name: os.environ[name] for name in ("HOME", "PACELINE_CACHE") if name in os.environ
        }

    def start(self, *command, env=None, log=None, **options):
        """Start a command. With `log`, its output goes to that file of the folder."""
        namespaces = [
            f"{option}=/proc/{self._init_pid}/ns/{name}"
            for option, name in zip(_NAMESPACES, ("net", "mnt", "uts", "pid_for_children"), strict=True)
        ]
        with open(self.folder / log, "w") if log else contextlib.nullcontext(subprocess.PIPE) as output:
            process = subprocess.Popen(
                ["nsenter", *namespaces, "env", f"--chdir={self.folder}", *map(str, command)],
                env=self.environment | (env or {}),
                text=True,
                **{"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output} | options,
            )
        self.processes.append(process)
        return process

    def run(self, *command, **options):
        return finish(self.start(*command, **options))

    def eventually(self, check, seconds=40):
        """As `support.waiting.eventually`, for checks that start processes. A failure shows the logs."""
        deadline = time.monotonic() + seconds
        while not (result := check()):
            if time.monotonic() > deadline:
                logs = [f"{log.name}:\n{log.read_text()[-2000:]}" for log in self.folder.glob("*.log")]
                pytest.fail("\n".join([f"gave up after {seconds} s", *logs]))
            time.sleep(0.2)
        return result

    def write(self, name, text, mode=0o600):
        path = self.folder / name
        path.write_text(text)
        path.chmod(mode)
        return path


def finish(process, seconds=200):
    """Wait for a process, and return its output. The test fails if the process does."""
    output, errors = process.communicate(timeout=seconds)
    assert process.returncode == 0, f"exit code {process.returncode}\n{output}\n{errors}"
    return output


@contextlib.contextmanager
def sandbox(hosts=""):
    require("unshare", "nsenter", "ip")
    unshare = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces")
    with tempfile.TemporaryDirectory() as name:  # Short, for it holds Unix sockets.
        folder = Path(name)
        (folder / "hosts").write_text(f"127.0.0.1 localhost sandbox\n{hosts}\n")
        command = [*unshare, "bash", "-c", _INIT_SCRIPT, "bash", folder / "hosts"]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={"PATH": PATH}
        ) as init:
            assert init.stdout.readline() == b"ready\n"
            box = Sandbox(folder, init.pid)
            try:
                yield box
            finally:
                init.stdin.close()
                for process in box.processes:
                    if process.returncode is None:
                        process.communicate(timeout=60)
