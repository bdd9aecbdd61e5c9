"""Jobs on Ray: `launch`, and a backend for Ray Train. Needs the `ray` extra."""

from dataclasses import dataclass, field
from typing import Any

from ray.train.backend import Backend
from ray.train.torch import TorchConfig

from paceline.launcher.local import check_count
from paceline.launcher.ray.bootstrap import Crew
from paceline.launcher.ray.launch import launch
from paceline.launcher.servers import MAX_SERVERS
from paceline.register import NAME

__all__ = ["PacelineConfig", "launch"]


@dataclass
class PacelineConfig(TorchConfig):
    """For `TorchTrainer(torch_config=...)`: the workers form a job, with `servers` parameter servers."""

    backend: str = field(default=NAME, init=False)
    servers: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        check_count("servers", self.servers, 0, MAX_SERVERS)

    @property
    def backend_cls(self) -> type:
        return _Backend


class _Backend(Backend):
    """Ray Train starts and shuts it down for each attempt, so every attempt has new servers."""

    def __init__(self) -> None:
        self._crew = Crew()

    def on_start(self, worker_group: Any, backend_config: PacelineConfig) -> None:
        self._crew.close()
        self._crew = Crew()
        self._crew.assemble(
            worker_group.execute_single_async,
            len(worker_group),
            backend_config.servers,
            backend_config.timeout_s,
        )

    def on_shutdown(self, worker_group: Any, backend_config: PacelineConfig) -> None:
        self._crew.close()
