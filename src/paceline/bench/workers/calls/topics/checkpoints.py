"""Checkpoints of optimizers and of plain values, beside `torch.save` on rank 0 and `torch.load` on all."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import paceline
from paceline.bench.workers.calls.pairs import JOB, Calls, adam, case, records, small_tensors
from paceline.bench.workers.checkpoint import save_durably


def _save(is_ours: bool, name: str, value: Any) -> None:
    if is_ours:
        paceline.save("run", **{name: value})
        return
    if not dist.get_rank():
        save_durably(value.state_dict() if name == "optimizer" else value, "run")
    dist.barrier()


def _optimizers(is_ours: bool, count: int) -> tuple[Any, Any, Any]:
    """What saves an optimizer that has stepped, what loads that into a new one, and what reads its state."""
    parameters = small_tensors(count)
    for parameter in parameters:
        parameter.grad = torch.rand_like(parameter)
    old, new = adam(parameters), adam(parameters)
    old.step()

    def load() -> Any:
        if is_ours:
            paceline.load("run", optimizer=new)
        else:
            new.load_state_dict(torch.load("run"))
        return new.state

    return partial(_save, is_ours, "optimizer", old), load, lambda: list(load().values())


def _load_values(is_ours: bool) -> Any:
    return paceline.load("run")["values"] if is_ours else torch.load("run")


@case("checkpoint: save an optimizer", "torch.save", "parameters", 3, 53, JOB)
def _save_optimizer(is_ours: bool, count: int) -> Calls:
    save, _, read = _optimizers(is_ours, count)
    yield save, read


@case("checkpoint: load an optimizer", "torch.load", "parameters", 3, 53, JOB)
def _load_optimizer(is_ours: bool, count: int) -> Calls:
    save, load, read = _optimizers(is_ours, count)
    save()
    yield load, read


@case("checkpoint: save plain values", "torch.save", "records", 1, 503, JOB)
def _save_plain(is_ours: bool, count: int) -> Calls:
    yield partial(_save, is_ours, "values", records(count)), partial(_load_values, is_ours)


@case("checkpoint: load plain values", "torch.load", "records", 1, 503, JOB)
def _load_plain(is_ours: bool, count: int) -> Calls:
    _save(is_ours, "values", records(count))
    yield partial(_load_values, is_ours)
