"""Runs a function as a job whose workers are Ray's actors."""

import contextlib
import pickle
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import cloudpickle
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from paceline.cluster.exits import is_clean
from paceline.cluster.identity import hash_seed
from paceline.errors import PacelineError, PeerError, WaitTimeout
from paceline.launcher import local, worker_main
from paceline.launcher.ray.bootstrap import TIMEOUT_SECONDS, Crew, locate
from paceline.launcher.servers import MAX_SERVERS

Result = TypeVar("Result")

_CULPRIT_SECONDS = 5.0  # For word from the rank that another blames.
_EXIT_SECONDS = 30.0


def launch(
    fn: Callable[..., Result],
    *args: Any,
    workers: int | None = None,
    servers: int = 0,
    resources: Mapping[str, float] | None = None,
    timeout: float = 600.0,
) -> list[Result]:
    """`paceline.launch` on the Ray cluster that this process is connected to.

    Each worker reserves `resources`, by default one CPU. If the cluster has no room for all of them within
    `timeout` seconds, none starts and `TimeoutError` is raised.
    """
    if not callable(fn):
        raise TypeError(f"launch needs a function to run, but got {type(fn).__name__}.")
    if not ray.is_initialized():
        raise PacelineError("This process is not connected to a Ray cluster. Call ray.init() first.")
    bundle = {"CPU": 1, **(resources or {})}
    if not bundle["CPU"] > 0:
        raise ValueError(f"A worker needs some CPU, but resources is {resources!r}.")
    workers = local.count_workers(workers, int(ray.cluster_resources().get("CPU", 0) // bundle["CPU"]))
    local.check_count("servers", servers, 0, MAX_SERVERS)
    task = ray.put(cloudpickle.dumps(partial(worker_main.run_function, fn, args)))
    with contextlib.ExitStack() as stack:
        room = ray.util.placement_group([bundle] * workers, strategy="PACK")
        stack.callback(ray.util.remove_placement_group, room)  # Which ends the actors in it.
        if not room.wait(timeout):
            free = {name: ray.available_resources().get(name, 0) for name in bundle}
            raise WaitTimeout(
                f"Ray found no room in {timeout:g} s for {workers} workers of {bundle} each. Free: {free}."
            )
        actors = _start(room, bundle, workers)
        crew = stack.enter_context(contextlib.closing(Crew()))
        crew.assemble(lambda rank, *call: actors[rank].call.remote(*call), workers, servers, TIMEOUT_SECONDS)
        return _supervise(actors, task, crew.serving)


class _Worker:
    def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        return fn(*args)

    def run(self, task: bytes) -> worker_main.Report:
        try:
            return worker_main.Report(0, cloudpickle.dumps(worker_main.load(task)()))
        except BaseException as error:
            return worker_main.Report(0) if is_clean(error) else worker_main.report_of(error)


def _start(room: Any, bundle: dict[str, float], workers: int) -> list[Any]:
    """The actors in the order of ranks, those of a node side by side."""
    others = {name: amount for name, amount in bundle.items() if name not in ("CPU", "GPU", "memory")}
    kind = ray.remote(_Worker).options(
        num_cpus=bundle["CPU"],
        num_gpus=bundle.get("GPU"),
        memory=bundle.get("memory"),
        resources=others,
        scheduling_strategy=PlacementGroupSchedulingStrategy(room),
        runtime_env={"env_vars": {"PYTHONHASHSEED": str(hash_seed())}},
    )
    actors = [kind.remote() for _ in range(workers)]
    places = ray.get([actor.call.remote(locate) for actor in actors])
    return [actors[index] for index in sorted(range(workers), key=places.__getitem__)]


def _supervise(actors: list[Any], task: Any, serving: dict[Any, str]) -> list[Any]:
    running = {actor.run.remote(task): rank for rank, actor in enumerate(actors)}
    reports, exits = dict[int, worker_main.Report](), []
    patience: float | None = None
    while running and (ready := ray.wait([*serving, *running], timeout=patience)[0]):
        rank = running.pop(ready[0], None)
        try:
            report = ray.get(ready[0])
        except RayError as error:
            raise PeerError(f"{serving.get(ready[0], f'rank {rank}')} died: {error}", rank) from None
        assert rank is not None  # A server serves until it is killed.
        reports[rank], report.time = report, time.monotonic()  # Nodes' own clocks differ.
        if report.failure and report.blames not in running.values():
            break
        if report.failure:
            patience = _CULPRIT_SECONDS
        else:  # Its exit handlers run, and ranks that still wait for it learn that it has left.
            exits.append(actors[rank].__ray_terminate__.remote())
    if failure := local.first_failure(reports, {}, ""):
        raise PeerError(failure.text, failure.rank)
    ray.wait(exits, num_returns=len(exits), timeout=_EXIT_SECONDS)
    results = [reports[rank].result for rank in range(len(actors))]
    return [pickle.loads(result) if result else None for result in results]
