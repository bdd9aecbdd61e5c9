"""One rank of a candidate in `paceline bench checkpoint`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import paceline
from paceline.bench.harness.process_group import join
from paceline.bench.harness.worker import seconds_per_call


def save_durably(value: Any, path: str | Path, save: Callable[[Any, Any], None] = torch.save) -> None:
    """Save a value as a careful user of PyTorch does: with an fsync and a rename."""
    with open(f"{path}.new", "wb") as file:
        save(value, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


class CheckpointWorker:
    """Saves and loads a model with Paceline or with PyTorch.

    Both use Paceline's barrier, which costs far less than Gloo's.
    """

    def __init__(self, is_ours: bool, path: str) -> None:
        join("paceline", pinned=True)
        self._is_ours = is_ours
        self._path = Path(path)

    def prepare(self, tensors: int, nbytes: int) -> None:
        """Make a model of so many tensors of `nbytes` each, and save it once."""
        torch.manual_seed(0)
        self._model = nn.ParameterList(torch.rand(nbytes // 4) for _ in range(tensors))
        self.save()

    def time(self, method: str, calls: int) -> float:
        """The seconds of one `"save"` or `"load"`."""
        dist.barrier()
        return seconds_per_call(getattr(self, method), calls)

    def save(self) -> None:
        """Save the model over its earlier checkpoint. With PyTorch, rank 0 writes and the others wait."""
        if self._is_ours:
            paceline.save(self._path, model=self._model)
            return
        if dist.get_rank() == 0:
            save_durably(self._model.state_dict(), self._path)
        dist.barrier()

    def load(self) -> None:
        """Load the checkpoint into every rank's model."""
        if self._is_ours:
            paceline.load(self._path, model=self._model)
        else:
            self._model.load_state_dict(torch.load(self._path, weights_only=True))
