"""Jobs on Ray: `launch`, and a backend for Ray Train. It needs the `ray` extra."""

from dataclasses import dataclass, field
from typing import Protocol

from ray.train.backend import Backend
from ray.train.torch import TorchConfig

from paceline.launcher.limits import check_servers
from paceline.launcher.ray.bootstrap import RayJob, SubmitToWorker
from paceline.launcher.ray.launch import launch
from paceline.register import NAME

__all__ = ["PacelineConfig", "launch"]


@dataclass
class PacelineConfig(TorchConfig):
    """The `torch_config` of a `TorchTrainer` whose workers form a Paceline job.

    Args:
        timeout_s: The process group's timeout, in seconds.
        servers: How many parameter servers to start on the workers' nodes. They end with the job.

    Raises:
        ValueError: `servers` is out of range.
    """

    backend: str = field(default=NAME, init=False)
    servers: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        check_servers(self.servers)

    @property
    def backend_cls(self) -> type:
        """The class with which Ray Train sets up the workers."""
        return _TrainBackend


class _TrainWorkers(Protocol):
    """What is needed of Ray Train's group of workers."""

    execute_single_async: SubmitToWorker

    def __len__(self) -> int: ...


class _TrainBackend(Backend):
    """Sets up Ray Train's workers. It is started and shut down for each attempt, so each has new servers."""

    def __init__(self) -> None:
        self._job = RayJob()

    def on_start(self, worker_group: _TrainWorkers, backend_config: PacelineConfig) -> None:
        """Make a job of the workers, before the training function starts."""
        self._job.close()
        self._job = RayJob()
        self._job.start(
            worker_group.execute_single_async,
            size=len(worker_group),
            server_count=backend_config.servers,
            timeout=backend_config.timeout_s,
        )

    def on_shutdown(self, worker_group: _TrainWorkers, backend_config: PacelineConfig) -> None:
        """Kill the job's servers."""
        self._job.close()
