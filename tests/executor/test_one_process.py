"""The promise: N workers compute what one plain PyTorch process computes on the joint batch."""

import importlib
import pkgutil
import random
import traceback
from collections import ChainMap
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from support import ranks
from support.servers import named_servers
from support.training import LOSSES, OPTIMIZERS, SCHEDULERS, Case, train

from paceline import _torch
from paceline._torch.probe import PrivateApi
from paceline.executor import step
from paceline.executor.grads import buckets
from paceline.graph.ssa import Graph

FEATURES = {
    "optimizer": list(OPTIMIZERS),
    "loss": list(LOSSES),
    "scheduler": list(SCHEDULERS),
    "data": ["list", "shuffled", "workers"],
    "micro_batches": [2, 3],
    "own_step": [0, 2],
    "deferred": ["after", "closure"],
    "clip": [0.1],
    "checkpointing": ["reentrant", "plain"],
    "meddling": ["load_optimizer", "clear_state", "vector", "clamp", "unfreeze"],
    **{
        name: [True]
        for name in ("groups", "tied", "frozen", "unused", "sparse", "batch_norm", "hooks", "ema")
    },
}


def is_possible(case, strategy):
    if strategy == "reduce" and (case.optimizer == "nadam" or case.sparse or case.own_step is not None):
        return False
    if strategy == "parameter_server" and (case.optimizer == "nadam" or case.own_step is not None):
        return False
    if case.hooks and case.checkpointing == "reentrant":  # One process shows its hooks each use apart.
        return False
    compares_samples = case.batch_norm or case.loss == "contrastive"
    return case.micro_batches == 1 or not (compares_samples or case.loss == "two_heads")


def combinations(seed, count):
    generator = random.Random(seed)
    for _ in range(count):
        chosen = [name for name in FEATURES if generator.random() < 0.5]
        case = Case(**{name: generator.choice(FEATURES[name]) for name in chosen})
        yield replace(case, deferred=None) if case.groups or case.sparse else case


def differences(runs, tolerance, prepare):
    """On each rank: how the executor's results differ from the oracle's, which the ranks work out in turn."""
    cases, found = list(dict.fromkeys(case for case, _ in runs)), []
    shares = [None] * dist.get_world_size()
    dist.all_gather_object(shares, {case: train(case) for case in cases[dist.get_rank() :: len(shares)]})
    expected = ChainMap(*shares)
    if prepare:
        prepare()
    for case, strategy in runs:
        try:
            torch.testing.assert_close(train(case, strategy), expected[case], rtol=tolerance, atol=tolerance)
        except Exception:
            found.append(f"{strategy}: {case}\n{traceback.format_exc(-4)}")
    return found


def check(cases, workers, *strategies, tolerance=1e-7, **options):
    runs = [(case, strategy) for case in cases for strategy in strategies if is_possible(case, strategy)]
    check_runs(runs, workers, tolerance, **options)


def check_runs(runs, workers, tolerance=1e-7, prepare=None, **options):
    assert runs
    found = ranks.run(differences, runs, tolerance, prepare, ranks=workers, **options)
    assert not any(found), "\n".join(rank[0] for rank in found if rank)


ALONE = [Case(**{name: value}) for name, values in FEATURES.items() for value in values]
every_strategy = pytest.mark.parametrize("strategy", ["auto", "reduce", "all_reduce"])
every_size = pytest.mark.parametrize("workers", [1, 2, 3, pytest.param(4, marks=pytest.mark.slow)])


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2, 3, 4])
def test_each_feature_alone(workers):
    """Wherever "reduce" is possible, "auto" is that."""
    fused = [(case, "reduce" if is_possible(case, "reduce") else "auto") for case in ALONE]
    check_runs(fused + [(case, "all_reduce") for case in ALONE], workers)


@pytest.mark.slow
@every_strategy
@every_size
def test_features_in_random_combinations(workers, strategy):
    check(combinations(f"{workers} {strategy}", 80 if strategy == "reduce" else 30), workers, strategy)


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "servers"), [(3, 0), (2, 2)])
def test_through_a_parameter_server(workers, servers):
    cases = [
        Case(**{name: value}) for name in ("optimizer", "meddling") for value in FEATURES[name] if servers
    ]
    cases += combinations(f"{servers} servers", 20)
    with named_servers(servers) as env:
        check([replace(case, steps=5) for case in cases], workers, "parameter_server", env=env)


@every_size
def test_twenty_steps_in_float32(workers):
    cases = [Case(optimizer, dtype=torch.float32, steps=20) for optimizer in ("momentum", "adam", "adamw")]
    check(cases, workers, "auto", tolerance=2e-5)


@pytest.mark.slow
@every_size
def test_bfloat16_autocast_in_combinations(workers):
    """With plain steps, since an adaptive optimizer would magnify bfloat16's rounding."""
    mixed = {"autocast": True, "dtype": torch.float32, "optimizer": "sgd", "steps": 4, "sparse": False}
    cases = [replace(case, **mixed, groups=False) for case in (Case(), *combinations(workers, 10))]
    check(cases, workers, "auto", "all_reduce", tolerance=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "strategy"),
    [
        pytest.param(1, "reduce", marks=pytest.mark.slow),
        (2, "auto"),
        pytest.param(3, "all_reduce", marks=pytest.mark.slow),
        pytest.param(4, "auto", marks=pytest.mark.slow),
    ],
)
def test_a_compiled_model_in_combinations(workers, strategy):
    possible = (case for case in combinations(f"compiled {workers}", 99) if is_possible(case, strategy))
    check([replace(next(possible), compiled=True, steps=4)], workers, strategy)


@pytest.mark.slow
def test_without_shared_memory():
    cases = [Case(checkpointing="reentrant"), Case(unused=True), Case(sparse=True), *combinations("gloo", 6)]
    check([replace(case, steps=4) for case in cases], 3, "auto", env=ranks.NO_SHM)


@pytest.mark.slow
@pytest.mark.parametrize("hosts", ["aabb", "aba"])
def test_across_hosts(hosts):
    cases = [Case(checkpointing="reentrant"), Case(unused=True), Case(sparse=True), *combinations(hosts, 12)]
    cases = [replace(case, steps=4) for case in cases if is_possible(case, "reduce")]
    check(cases, len(hosts), "reduce", env=ranks.on_hosts(hosts))


@pytest.mark.slow
@pytest.mark.parametrize("env", [None, ranks.on_hosts("ab")], ids=["one host", "two hosts"])
def test_each_rank_may_run_the_steps_graph_in_any_order_that_its_edges_allow(env):
    def shuffle_operations():
        generator = random.Random(dist.get_rank())
        buckets.BUCKET_BYTES = 1024
        step.Graph = lambda operations: Graph(
            replace(each, priority=generator.random()) for each in operations
        )

    cases = [replace(case, steps=4) for case in combinations("any order", 12)]
    check(cases, 2, "auto", "all_reduce", "parameter_server", prepare=shuffle_operations, env=env)


def test_with_none_of_pytorchs_private_api():
    def lose_private_api():
        for found in pkgutil.walk_packages(_torch.__path__, "paceline._torch."):
            for api in vars(importlib.import_module(found.name)).values():
                if isinstance(api, PrivateApi):
                    vars(api).update(problem="it is gone", is_available=False)

    cases = [
        Case(loss="stated", clip=0.1, batch_norm=True),
        Case(loss="stated", sparse=True, micro_batches=2),
    ]
    check(cases, 2, "auto", prepare=lose_private_api)


def test_beside_a_default_group_of_gloo():
    check([Case(batch_norm=True, data="shuffled")], 2, "auto", backend="gloo")
