"""One rank of a contender in `paceline bench checkpoint`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import paceline
from paceline.bench.harness.process_group import join
from paceline.bench.harness.worker import seconds_each


def save_durably(value: Any, path: str | Path, save: Callable[[Any, Any], None] = torch.save) -> None:
    """As a careful user of PyTorch does: with an fsync and a rename."""
    with open(f"{path}.new", "wb") as file:
        save(value, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


class Player:
    """Both contenders get Paceline's barrier, which costs far less than Gloo's."""

    def __init__(self, is_ours: bool, path: str) -> None:
        join("paceline", pinned=True)
        self._is_ours, self._path = is_ours, Path(path)

    def prepare(self, tensors: int, nbytes: int) -> None:
        torch.manual_seed(0)
        self._model = nn.ParameterList(torch.rand(nbytes // 4) for _ in range(tensors))
        self.save()

    def time(self, verb: str, repeats: int) -> float:
        dist.barrier()
        return seconds_each(getattr(self, verb), repeats)

    def save(self) -> None:
        if self._is_ours:
            paceline.save(self._path, model=self._model)
            return
        if not dist.get_rank():
            save_durably(self._model.state_dict(), self._path)
        dist.barrier()

    def load(self) -> None:
        if self._is_ours:
            paceline.load(self._path, model=self._model)
        else:
            self._model.load_state_dict(torch.load(self._path, weights_only=True))
