"""The program that test_ray.py runs inside its sandbox. It writes a file for each case."""

import json
import os
import random
import signal
import time
from pathlib import Path

import psutil
import ray
import torch
from ray.cluster_utils import Cluster
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

import paceline
from paceline.ray import PacelineConfig
from paceline.wire.secret import secret

FOLDER = Path.cwd()
TRAINING = (FOLDER / "training.txt").read_text()


def work():
    from paceline.store.client.status import status
    from paceline.wire.address import Address

    draws, names = [torch.rand(1).item(), random.random()], {}
    exec(TRAINING, names)
    store = paceline.kvstore.create("dist_sync")
    store.init("sum", torch.zeros(1))
    store.push("sum", torch.tensor([paceline.rank() + 1.0]))
    return {
        "rank": paceline.rank(),
        "local": "{LOCAL_RANK}/{LOCAL_WORLD_SIZE}".format(**os.environ),
        "draws": draws,
        "hash": hash("text"),
        "weights": names["weights"],
        "sum": store.pull("sum").tolist(),
        "pushes_at_server": status(Address.parse(os.environ["PACELINE_SERVERS"]), 0.01, 30)["pushes"],
    }


def train():
    (FOLDER / f"train-{ray.train.get_context().get_world_rank()}.json").write_text(json.dumps(work()))


def greet(driver):
    with paceline.Endpoint() as endpoint:
        endpoint.send(driver, "token", os.environ["PACELINE_TOKEN"])


def raises():
    raise KeyError("lost key")


def failure_of(launch, *args, **options):
    try:
        return ["no failure", None, str(launch(*args, **options))]
    except paceline.PacelineError as error:
        return [type(error).__name__, getattr(error, "rank", None), str(error)]


def when_rank_1(does):
    return failure_of(
        paceline.launch,
        lambda: does() if paceline.rank() else torch.distributed.barrier(),
        workers=2,
        on="ray",
    )


def kill_the_server():
    port = int(os.environ["PACELINE_SERVERS"].rpartition(":")[2])
    (pid,) = [each.pid for each in psutil.net_connections() if each.laddr.port == port and not each.raddr]
    os.kill(pid, signal.SIGKILL)
    time.sleep(300)


def record(case, seen):
    (FOLDER / "draft").write_text(json.dumps(seen))
    (FOLDER / "draft").rename(FOLDER / f"{case}.json")


record("unconnected", failure_of(paceline.launch, work, on="ray"))
node = {"object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False, **node})
cluster.add_node(num_cpus=1, **node)
ray.init(cluster.address)
TorchTrainer(
    train,
    torch_config=PacelineConfig(servers=1),
    scaling_config=ScalingConfig(num_workers=2),
    run_config=RunConfig(storage_path=str(FOLDER / "results")),
).fit()
record("train", [json.loads((FOLDER / f"train-{rank}.json").read_text()) for rank in range(2)])
record("launch", paceline.launch(work, servers=1, on="ray"))
with paceline.Endpoint() as own:
    paceline.launch(greet, own.address, workers=1, on="ray")
    os.environ["XDG_CONFIG_HOME"] = str(FOLDER / "another home")
    tokens = paceline.launch(os.getenv, "PACELINE_TOKEN", workers=1, on="ray")
    record("secrets", [own.recv("token", 0), *tokens, secret().decode()])
record("raises", when_rank_1(raises))
record("dies", when_rank_1(lambda: signal.raise_signal(signal.SIGKILL)))
record("leaves", when_rank_1(lambda: None))
record("server dies", failure_of(paceline.launch, kill_the_server, workers=1, servers=1, on="ray"))
record("no room", failure_of(paceline.ray.launch, work, workers=2, resources={"CPU": 2}, timeout=1))
deadline = time.monotonic() + 30
while (free := ray.available_resources().get("CPU")) != 3 and time.monotonic() < deadline:
    time.sleep(0.2)
record("free CPUs", free)
