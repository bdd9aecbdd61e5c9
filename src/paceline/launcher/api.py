"""The launcher's entry points: run a function or a script as a job, or as this host's part of one."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from paceline.errors import PacelineError
from paceline.launcher import task
from paceline.launcher.agent import Agent
from paceline.launcher.limits import count_workers
from paceline.launcher.rendezvous.handler import RendezvousHandler, StandaloneHandler

Result = TypeVar("Result")


def launch(
    fn: Callable[..., Result], *args: Any, workers: int | None = None, servers: int = 0, on: str = "host"
) -> list[Result]:
    """Run `fn(*args)` on every rank of a new, initialised job.

    Args:
        fn: The function. It is sent with cloudpickle, so it may be a closure, or be defined in a notebook.
        *args: Its arguments, the same on all ranks.
        workers: The number of ranks. By default one for each GPU; without any, one for each usable core, 8
            at most.
        servers: How many parameter servers to start for the job's `dist` stores. They end with the job.
        on: "host" for this one, or "ray" for the Ray cluster that this process is connected to.

    Returns:
        What `fn` returned, by rank.

    Raises:
        PeerError: A worker or a server failed, which ends the job. It has that worker's rank and traceback.
        TypeError: `fn` is not callable.
        ValueError: `workers`, `servers` or `on` is out of range. Nothing was started.
    """
    if task.is_unpickling():
        raise PacelineError(
            "A worker imported a module that calls paceline.launch, and would launch for ever. Put that call "
            'in a function, or under `if __name__ == "__main__":`.'
        )
    if on == "ray":
        from paceline.launcher.ray.launch import launch as launch_on_ray

        return launch_on_ray(fn, *args, workers=workers, servers=servers)
    if on != "host":
        raise ValueError(f'on must be "host" or "ray", but is {on!r}.')
    with contextlib.closing(StandaloneHandler(count_workers(workers))) as rendezvous:
        return Agent(task.pickle_function(fn, args), rendezvous, servers, shows_all_output=False).run()


def launch_script(
    script: str,
    arguments: Sequence[str],
    *,
    as_module: bool,
    rendezvous: RendezvousHandler,
    servers: int,
    shows_all_output: bool,
) -> None:
    """Run a script, or a module, on this host's workers until the job ends. It raises as `launch` does."""
    Agent(task.pickle_script(script, arguments, as_module), rendezvous, servers, shows_all_output).run()
