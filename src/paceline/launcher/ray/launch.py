"""Runs a function as a job whose workers are Ray's actors."""

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from paceline.cluster.deadline import DEFAULT_TIMEOUT_SECONDS
from paceline.cluster.exits import is_clean
from paceline.cluster.identity import hash_seed
from paceline.errors import PacelineError, PeerError, WaitTimeout
from paceline.launcher import task
from paceline.launcher.failures import first_failure
from paceline.launcher.limits import check_servers, count_workers
from paceline.launcher.ray.bootstrap import RayJob, current_node
from paceline.launcher.task import TaskReport

Result = TypeVar("Result")

_BLAMED_RANK_SECONDS = 5.0  # For the report of a rank that another one blames.
_EXIT_SECONDS = 30.0  # For the exit handlers of workers that have finished.


def launch(
    fn: Callable[..., Result],
    *args: Any,
    workers: int | None = None,
    servers: int = 0,
    resources: Mapping[str, float] | None = None,
    timeout: float = 600.0,
) -> list[Result]:
    """Run `fn(*args)` on every rank of a new job, on the Ray cluster that this process is connected to.

    Args:
        fn: The function. It is sent with cloudpickle.
        *args: Its arguments, the same on all ranks.
        workers: The number of ranks. By default as many as fit on the cluster, 8 at most.
        servers: How many parameter servers to start, on the workers' nodes. They end with the job.
        resources: What each worker reserves, such as `{"CPU": 8}`. By default one CPU.
        timeout: The seconds to wait for the cluster to have room for all the workers.

    Returns:
        What `fn` returned, by rank.

    Raises:
        PeerError: A worker or a server failed, which ends the job. It has that worker's rank and traceback.
        TimeoutError: The cluster had no room in time. No worker was started, and nothing stays reserved.
        PacelineError: This process is not connected to a cluster.
        TypeError: `fn` is not callable.
        ValueError: `workers`, `servers` or `resources` is out of range.
    """
    if not ray.is_initialized():
        raise PacelineError("This process is not connected to a Ray cluster. Call ray.init() first.")
    bundle = {"CPU": 1, **(resources or {})}
    if not bundle["CPU"] > 0:
        raise ValueError(f"A worker needs some CPU, but resources is {resources!r}.")
    workers = count_workers(workers, capacity=int(ray.cluster_resources().get("CPU", 0) // bundle["CPU"]))
    check_servers(servers)
    pickled_task = ray.put(task.pickle_function(fn, args))
    with contextlib.ExitStack() as stack:
        placement = ray.util.placement_group([bundle] * workers, strategy="PACK")
        stack.callback(ray.util.remove_placement_group, placement)  # That also ends the actors in it.
        if not placement.wait(timeout):
            free = {name: ray.available_resources().get(name, 0) for name in bundle}
            raise WaitTimeout(
                f"Ray found no room in {timeout:g} s for {workers} workers of {bundle} each. Free: {free}."
            )
        actors = _start_actors(placement, bundle, workers)
        job = stack.enter_context(contextlib.closing(RayJob()))
        job.start(
            lambda rank, *call: actors[rank].call.remote(*call), workers, servers, DEFAULT_TIMEOUT_SECONDS
        )
        return _run_task(actors, pickled_task, job.server_exits)


class _WorkerActor:
    """One rank of the job."""

    def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Run a step of the job's set-up."""
        return fn(*args)

    def run(self, pickled_task: bytes) -> TaskReport:
        """Run the user's function."""
        try:
            return task.run(pickled_task)
        except BaseException as error:
            return TaskReport() if is_clean(error) else TaskReport.from_error(error)


def _start_actors(placement: PlacementGroup, bundle: dict[str, float], workers: int) -> list[ActorHandle]:
    """Start the workers, and return them in the order of ranks: those of one node are neighbours."""
    custom = {name: amount for name, amount in bundle.items() if name not in ("CPU", "GPU", "memory")}
    actor_class = ray.remote(_WorkerActor).options(
        num_cpus=bundle["CPU"],
        num_gpus=bundle.get("GPU"),
        memory=bundle.get("memory"),
        resources=custom,
        scheduling_strategy=PlacementGroupSchedulingStrategy(placement),
        runtime_env={"env_vars": {"PYTHONHASHSEED": str(hash_seed())}},
    )
    actors = [actor_class.remote() for _ in range(workers)]
    nodes = ray.get([actor.call.remote(current_node) for actor in actors])
    order = sorted(range(workers), key=lambda index: nodes[index])
    return [actors[index] for index in order]


def _run_task(
    actors: list[ActorHandle], pickled_task: ray.ObjectRef, server_exits: Mapping[ray.ObjectRef, str]
) -> list[Any]:
    """Run the task on all actors, and return its results or raise the failure that caused the others."""
    running = {actor.run.remote(pickled_task): rank for rank, actor in enumerate(actors)}
    reports: dict[int, TaskReport] = {}
    exiting = []
    timeout = None
    while running:
        ready, _ = ray.wait([*server_exits, *running], timeout=timeout)
        if not ready:
            break
        (reference,) = ready
        rank = running.pop(reference, None)
        try:
            report: TaskReport = ray.get(reference)
        except RayError as error:
            name = server_exits.get(reference, f"rank {rank}")
            raise PeerError(f"{name} died: {error}", rank) from None
        assert rank is not None  # A server serves until it is killed.
        report.ended_at = time.monotonic()  # Nodes' own clocks differ.
        reports[rank] = report
        if not report.failure:
            # Its exit handlers run, and ranks that still wait for it learn that it has left.
            exiting.append(actors[rank].__ray_terminate__.remote())
        elif report.blamed_rank in running.values():
            timeout = _BLAMED_RANK_SECONDS
        else:
            break
    if failure := first_failure(reports, failed_exits={}):
        raise PeerError(failure.text, failure.rank)
    ray.wait(exiting, num_returns=len(exiting), timeout=_EXIT_SECONDS)
    return [reports[rank].load_result() for rank in range(len(actors))]
