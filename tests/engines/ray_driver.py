"""The program that test_ray.py runs inside its sandbox. It writes what it saw to seen.json."""

import json
import os
import random
import signal
import time
from pathlib import Path

import ray
import torch
from ray.cluster_utils import Cluster
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

import paceline
from paceline.ray import PacelineConfig

FOLDER = Path.cwd()
TRAINING = (FOLDER / "training.txt").read_text()


def work():
    from paceline.store.status import status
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


seen = {"unconnected": failure_of(paceline.launch, work, on="ray")}
node = {"object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False, **node})
cluster.add_node(num_cpus=1, **node)
ray.init(cluster.address)
seen["launch"] = paceline.launch(work, servers=1, on="ray")
seen["raises"] = when_rank_1(raises)
seen["dies"] = when_rank_1(lambda: signal.raise_signal(signal.SIGKILL))
seen["leaves"] = when_rank_1(lambda: None)
seen["no room"] = failure_of(paceline.ray.launch, work, workers=4, timeout=1)
TorchTrainer(
    train,
    torch_config=PacelineConfig(servers=1),
    scaling_config=ScalingConfig(num_workers=2),
    run_config=RunConfig(storage_path=str(FOLDER / "results")),
).fit()
seen["train"] = [json.loads((FOLDER / f"train-{rank}.json").read_text()) for rank in range(2)]
deadline = time.monotonic() + 30
while (free := ray.available_resources().get("CPU")) != 3 and time.monotonic() < deadline:
    time.sleep(0.2)
(FOLDER / "seen.json").write_text(json.dumps(seen | {"free CPUs": free}))
ray.shutdown()
cluster.shutdown()
