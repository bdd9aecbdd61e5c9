"""`paceline server` and `paceline status`, as a person at a terminal uses them."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading

import psutil
import pytest
import torch
from click.testing import CliRunner

import paceline
from paceline.cli import main
from paceline.store.server.server import StoreServer
from paceline.wire.address import Address

RULES = """
import torch
print("loading")
def add_threads(key, summed, stored):
    stored += summed * torch.get_num_threads()
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*options):
        command = [sys.executable, "-P", "-m", "paceline", "server", *options]
        env = {name: os.environ[name] for name in os.environ.keys() - {"OMP_NUM_THREADS", "PYTHONUNBUFFERED"}}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(psutil.Popen(command, cwd=tmp_path, env=env, text=True, **pipes))
        return started[-1], started[-1].stdout.readline().removesuffix("\n")

    yield start
    for process in started:
        if process.poll() is None:
            process.kill()
        process.communicate()


@pytest.fixture
def address():
    server = StoreServer(Address.parse("127.0.0.1:0"))
    thread = threading.Thread(target=server.serve)
    thread.start()
    yield server.address
    server.stop()
    thread.join()


@pytest.fixture
def invoke(monkeypatch, tmp_path):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(main, arguments, catch_exceptions=False)


def client(address, rank=0, num_workers=1):
    return paceline.kvstore.create("dist_async", servers=[address], rank=rank, num_workers=num_workers)


@pytest.mark.slow
def test_a_server_prints_its_address_stops_on_either_signal_and_keeps_its_values(start, tmp_path):
    (tmp_path / "own.py").write_text(RULES)
    for run, number in enumerate([signal.SIGTERM, signal.SIGINT], 1):
        server, address = start("--dir", "kept", "--rules", "own")
        listening = [each.laddr for each in server.net_connections() if each.status == "LISTEN"]
        assert [f"{host}:{port}" for host, port in listening] == [address] and "127.0.0.1:" in address
        store = client(address)
        store.init("w", torch.zeros(2))
        store.set_optimizer("add_threads")
        store.push("w", torch.ones(2))
        assert store.pull("w").tolist() == [run, run]
        store.close()
        server.send_signal(number)
        assert server.communicate() == ("", "loading\n") and server.returncode == 0


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (["--listen", "7000"], "'7000' is not an address: write HOST:PORT"),
        (["--listen", "TAKEN"], r"^Error: Cannot listen on 127.0.0.1:\d+: Address already in use.\n$"),
        (["--dir", "broken.py"], "'broken.py' is a file"),
        (["--dir", "broken.py/below"], r"^Error: .*broken.py/below.*\n$"),
        (["--rules", "absent"], r"^Error: Cannot load .*: No module named 'absent'\n$"),
        (["--rules", "broken"], r"last\):\n  File \S+broken.py\", line 1(?s:.*)ZeroDivisionError"),
        (["--rules", "empty"], "'empty' defines no public function"),
        (["--rules", "clashing"], "clashing.sgd has the name of a built-in optimizer"),
    ],
)
def test_a_server_that_cannot_start_says_why(invoke, tmp_path, options, text):
    for name, source in {"broken": "1 / 0", "empty": "", "clashing": "def sgd(): pass"}.items():
        (tmp_path / f"{name}.py").write_text(source)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = invoke("server", *(each.replace("TAKEN", f"127.0.0.1:{port}") for each in options))
    assert result.exit_code and re.search(text, result.output)


def test_status_shows_what_the_workers_did(invoke, address):
    fast, slow = (client(address, rank, 2) for rank in range(2))
    for store in (fast, slow):
        store.init("w", torch.zeros(250))
        store.set_optimizer("sgd", lr=1, momentum=0.5)
        store.pull("w")
    for _ in range(3):
        fast.pushpull("w", torch.ones(250))
    slow.pushpull("w", torch.ones(250))
    (report,) = json.loads(invoke("status", address, "--json", "--interval", "0.01").stdout)["servers"]
    expected = {
        "health": "ok",
        "keys": 1,
        "value_bytes": 1000,
        "state_bytes": 1000,
        "clients": 2,
        "pushes": 4,
    }
    expected |= {"pulls": 6, "bytes_out": 6000, "most_staleness": 3, "mean_staleness": 0.75, "most_lead": 2}
    assert {name: report[name] for name in expected} == expected and not any(report["per_second"].values())
    text = invoke("status", address, "--interval", "0.01").output
    assert "ok, in memory only" in text and "1, with 1.0 kB of values" in text and "0/s, 4 in all" in text
    for store in (fast, slow):
        store.close()


def test_rates_are_of_what_happens_between_two_samples(invoke, address, monkeypatch):
    store = client(address)
    store.init("w", torch.zeros(250))
    store.pull("w")
    monkeypatch.setattr("paceline.store.client.status.sleep", lambda _: [store.pull("w") for _ in range(5)])
    (report,) = json.loads(invoke("status", address, "--json").stdout)["servers"]
    rates = report["per_second"]
    assert rates["pulls"] > 5 / report["seconds"] and rates["bytes_out"] == pytest.approx(
        1000 * rates["pulls"]
    )
    assert rates["pushes"] == 0
    store.close()


def test_status_names_each_unreachable_server_and_shows_the_rest_without_torch(address):
    program = """
import atexit, sys
atexit.register(lambda: print("torch" in sys.modules))
import paceline.__main__
"""
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        closed.bind(("127.0.0.1", 0))
        lost = [f"127.0.0.1:{each.getsockname()[1]}" for each in (closed, silent)]
        command = [sys.executable, "-c", program, "status", *lost, address, "--timeout", "1.5"]
        result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and result.stdout.startswith(f"{address}\n  health     ok")
    assert result.stdout.endswith("\nFalse\n") and result.stderr == (
        f"Error: {lost[0]} is unreachable: Connection refused\n"
        f"{lost[1]} is unreachable: it did not answer within 1.5 s\n"
    )


def test_status_with_another_secret_is_refused(invoke, address, monkeypatch):
    monkeypatch.setenv("PACELINE_TOKEN", "another")
    result = invoke("status", address)
    assert result.exit_code == 1 and "its secret is not ours" in result.output
