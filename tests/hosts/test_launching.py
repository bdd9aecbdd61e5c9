"""`paceline run` and torchrun on hosts that are namespaces, where a host's own name resolves to 127.0.1.1."""

import json
import os
import subprocess
import sys
import time

import pytest
import torch
import torch.nn.functional as F
from support import plain

pytestmark = pytest.mark.cluster

PLACES = """
import json, os, random, subprocess, torch, paceline, torch.distributed as dist
store = paceline.kvstore.create("dist_sync")
store.init("w", torch.zeros(100_000))
store.pushpull("w", total := torch.full([100_000], paceline.rank() + 1.0))
table = paceline.Embedding("table", 4, optimizer="sgd", lr=1.0, init_scale=0)
table(torch.tensor([7, 100 + paceline.rank()])).sum().backward()
table.step()
rows = table(torch.tensor([7, 100, 101, 102]))[:, 0]
mine = {
    "draws": [hash("word"), random.random(), torch.rand(1).item()],
    "values": [total.unique().tolist(), (rows / rows[1]).tolist(), len(table)],
    "servers": [address.split(":")[0] for address in os.environ.get("PACELINE_SERVERS", "").split(",")],
    "place": [os.uname().nodename, paceline.Endpoint().address.split(":")[0], os.environ["LOCAL_RANK"]],
}
dist.all_gather_object(everyone := [None] * paceline.world_size(), mine)
print(json.dumps(everyone))
"""

# It resumes where it can. At a step named by its arguments, the last rank raises or stalls, once.
TRAINING = """
import json, os, sys, time, torch, torch.nn.functional as F, paceline
from pathlib import Path
from support import plain
folder, events = Path(sys.argv[1]), dict(word.split("=") for word in sys.argv[2:])
model, optimizer, executor = plain.made()
try:
    done = paceline.load(folder / "saved", model=model, optimizer=optimizer)["step"]
except FileNotFoundError:
    done = 0
if not paceline.rank():
    with open(folder / "starts", "a") as starts:
        facts = done, paceline.world_size(), hash("word"), os.environ["MASTER_PORT"]
        print(json.dumps(facts), file=starts)
for step, (x, y) in enumerate(executor.batches([(plain.X, plain.Y)] * (9 - done)), done + 1):
    event = events.get(str(step))
    if event and paceline.rank() == paceline.world_size() - 1 and not (folder / event).exists():
        (folder / event).touch()
        time.sleep(1000) if event == "stall" else {}["no such shard"]
    loss = executor.step(F.cross_entropy(model(x), y))
    if step % 2 == 0:
        paceline.save(folder / "saved", model=model, optimizer=optimizer, step=step)
print(loss)
"""


@pytest.fixture
def start(tmp_path, make_network):
    """Starts a launcher on a host. Its standard error goes to a file, which `errors()` reads."""

    def start(host, script, *options, arguments=(), launcher=("paceline", "run")):
        path = tmp_path / f"{host.name}.py"
        path.write_text(script)
        command = host.command(sys.executable, "-m", *launcher, *options, path, *arguments)
        env = os.environ | {
            "PACELINE_TOKEN": "shared",
            "PYTHONPATH": os.path.dirname(os.path.dirname(__file__)),
        }
        with open(log := tmp_path / f"{host.name}.log", "w") as errors:
            process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=errors, text=True)
        process.errors = log.read_text
        return process

    return start


def output(process):
    text = process.communicate(timeout=200)[0]
    assert process.returncode == 0, process.errors()
    return text


def wait_while_running(condition, processes):
    while not condition():
        assert all(process.poll() is None for process in processes), [each.errors() for each in processes]
        time.sleep(0.02)


def undisturbed_loss():
    model = plain.network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    return [plain.plain_step(optimizer, F.cross_entropy(model(plain.X), plain.Y)) for _ in range(9)][-1]


def test_unequal_hosts_share_seeds_servers_a_store_and_a_table(make_network, start):
    first, second = make_network(2).hosts
    options = "--nnodes", "2", "--rdzv-endpoint", first.name, "--servers", "1"
    jobs = [start(host, PLACES, "-n", count, *options) for host, count in ((first, 2), (second, 1))]
    everyone = json.loads(output(jobs[0]))
    assert output(jobs[1]) == "" and [job.errors() for job in jobs] == ["", ""]
    places = [[host.name, host.address, place] for host, place in ((first, "0"), (first, "1"), (second, "0"))]
    assert [rank.pop("place") for rank in everyone] == places
    common = {"values": [[6], [3, 1, 1, 1], 4], "servers": [first.address, second.address]}
    assert everyone == [common | {"draws": everyone[0]["draws"]}] * 3


def test_after_a_failed_worker_and_a_lost_host_the_job_ends_with_the_undisturbed_loss(
    make_network, start, tmp_path
):
    network = make_network(2)
    first, second = network.hosts
    options = "--nnodes", "1:2", "--rdzv-endpoint", first.address, "--max-restarts", "2"
    options += "--rdzv-conf", "last_call_timeout=100"
    arguments = tmp_path, "4=raise", "7=stall"
    jobs = [start(host, TRAINING, "-n", 1, *options, arguments=arguments) for host in network.hosts]
    wait_while_running((tmp_path / "stall").exists, jobs)
    network.cut_off(second)
    cut_at = time.monotonic()
    loss = f"paceline: host host1 ({second.address}), with rank 1, went down or was cut off.\n"
    wait_while_running(lambda: loss in jobs[0].errors() and "coordinator at" in jobs[1].errors(), jobs)
    assert time.monotonic() - cut_at < 15
    assert float(output(jobs[0])) == pytest.approx(undisturbed_loss(), rel=1e-4)
    for errors in (job.errors() for job in jobs):
        assert errors.startswith(f"paceline: rank 1 on host1 ({second.address}) failed:\nTraceback")
        assert errors.count("Traceback") == errors.count("KeyError: 'no such shard'") == 1
    steps, sizes, hashes, ports = zip(*map(json.loads, (tmp_path / "starts").open()), strict=True)
    assert (steps, sizes) == ((0, 2, 6), (2, 2, 1)) and len(set(hashes)) == 1 and len(set(ports)) > 1


def test_a_killed_host_is_named_once_on_each_of_the_others(make_network, start, tmp_path):
    hosts = make_network(3).hosts
    script = f"import time; open({str(tmp_path / 'up')!r}, 'w'); time.sleep(1000)"
    options = "-n", "1", "--nnodes", "3", "--rdzv-endpoint", hosts[0].name
    jobs = [start(host, script, *options, "--node-rank", 2 - number) for number, host in enumerate(hosts)]
    wait_while_running((tmp_path / "up").exists, jobs)
    hosts[2].kill()
    for job in jobs[:2]:
        assert job.wait(15) == 1
        assert job.errors() == f"Error: host host2 ({hosts[2].address}), with rank 0, lost its launcher.\n"


def test_torchrun_across_hosts_restarts_and_resumes(make_network, start, tmp_path):
    hosts = make_network(2).hosts
    options = "--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint={hosts[0].name}", "--max-restarts=3"
    arguments, torchrun = (tmp_path, "4=raise"), ["torch.distributed.run"]
    jobs = [start(host, TRAINING, *options, arguments=arguments, launcher=torchrun) for host in hosts]
    assert [float(output(job)) for job in jobs] == [pytest.approx(undisturbed_loss(), rel=1e-4)] * 2
    assert [json.loads(line)[:2] for line in (tmp_path / "starts").open()] == [[0, 2], [2, 2]]


def test_one_host_listens_on_loopback_whatever_its_endpoint(make_network, start):
    script = """
import psutil, paceline
endpoint, _ = paceline.Endpoint(), paceline.init()
print({each.laddr.ip for each in psutil.net_connections() if each.status == "LISTEN"})
"""
    (host,) = make_network(1).hosts
    assert output(start(host, script, "-n", "1", "--rdzv-endpoint", host.address)) == "{'127.0.0.1'}\n"
