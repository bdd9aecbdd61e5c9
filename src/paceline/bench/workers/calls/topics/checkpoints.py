"""Checkpoints of optimizers and of plain values, beside `torch.save` on rank 0 and `torch.load` on all."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import paceline
from paceline.bench.workers.calls.inputs import adam, records, small_tensors
from paceline.bench.workers.calls.pairs import JOB, Calls, CallWithEffect, pair
from paceline.bench.workers.checkpoint import save_durably


def _save(is_ours: bool, name: str, value: Any) -> None:
    if is_ours:
        paceline.save("run", **{name: value})
        return
    if dist.get_rank() == 0:
        save_durably(value.state_dict() if name == "optimizer" else value, "run")
    dist.barrier()


class _OptimizerCheckpoint:
    """An optimizer that has made a step, to save; and a new one on the same parameters, to load into."""

    def __init__(self, is_ours: bool, count: int) -> None:
        self._is_ours = is_ours
        parameters = small_tensors(count)
        for parameter in parameters:
            parameter.grad = torch.rand_like(parameter)
        self._saved = adam(parameters)
        self._loaded = adam(parameters)
        self._saved.step()

    def save(self) -> None:
        """Save the first optimizer."""
        _save(self._is_ours, "optimizer", self._saved)

    def load(self) -> None:
        """Load the checkpoint into the second."""
        if self._is_ours:
            paceline.load("run", optimizer=self._loaded)
        else:
            self._loaded.load_state_dict(torch.load("run"))

    def read(self) -> list[Any]:
        """The state that the checkpoint holds."""
        self.load()
        return list(self._loaded.state.values())


def _load_values(is_ours: bool) -> Any:
    return paceline.load("run")["values"] if is_ours else torch.load("run")


@pair("checkpoint: save an optimizer", peer="torch.save", unit="parameters", small=3, large=53, ranks=JOB)
def _save_optimizer(is_ours: bool, count: int) -> Calls:
    checkpoint = _OptimizerCheckpoint(is_ours, count)
    yield CallWithEffect(checkpoint.save, read=checkpoint.read)


@pair("checkpoint: load an optimizer", peer="torch.load", unit="parameters", small=3, large=53, ranks=JOB)
def _load_optimizer(is_ours: bool, count: int) -> Calls:
    checkpoint = _OptimizerCheckpoint(is_ours, count)
    checkpoint.save()
    yield CallWithEffect(checkpoint.load, read=checkpoint.read)


@pair("checkpoint: save plain values", peer="torch.save", unit="records", small=1, large=503, ranks=JOB)
def _save_plain(is_ours: bool, count: int) -> Calls:
    yield CallWithEffect(
        partial(_save, is_ours, "values", records(count)), read=partial(_load_values, is_ours)
    )


@pair("checkpoint: load plain values", peer="torch.load", unit="records", small=1, large=503, ranks=JOB)
def _load_plain(is_ours: bool, count: int) -> Calls:
    _save(is_ours, "values", records(count))
    yield partial(_load_values, is_ours)
