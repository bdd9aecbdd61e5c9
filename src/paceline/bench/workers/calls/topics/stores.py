"""The KVStore, beside tensors in a dict and PyTorch's optimizers."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import paceline
from paceline.bench.models.networks import TINY_WIDTH
from paceline.bench.workers.calls.inputs import adam, small_tensors
from paceline.bench.workers.calls.pairs import JOB, Calls, CallWithEffect, pair
from paceline.bench.workers.checkpoint import save_durably

_by_keys = partial(pair, unit="keys", small=3, large=113)
_by_floats = partial(pair, unit="floats", small=7, large=300_007)
_HEIGHT = 100_003


@contextlib.contextmanager
def _store(values: list[Tensor], type: str = "local") -> Iterator[tuple[Any, list[int]]]:
    """A store that holds these values, and their keys."""
    with paceline.kvstore.create(type) as store:
        keys = list(range(len(values)))
        store.init(keys, values)
        yield store, keys


class _AdamRun(NamedTuple):
    """A store or an optimizer (`owner`), what makes a step of Adam with it, and what gives its values."""

    owner: Any
    step: Callable[[], object]
    values: Callable[[], list[Tensor]]

    def values_after_step(self) -> list[Tensor]:
        """The values after one more step, which show whether the optimizer's state is right."""
        self.step()
        return self.values()


@contextlib.contextmanager
def _trained(is_ours: bool, count: int) -> Iterator[_AdamRun]:
    """Small tensors after one step of Adam."""
    values = small_tensors(count)
    gradients = small_tensors(count)
    if is_ours:
        with _store(values) as (store, keys):
            store.set_optimizer("adam", lr=0.01, eps=1e-3)
            store.push(keys, gradients)
            yield _AdamRun(store, partial(store.push, keys, gradients), partial(store.pull, keys))
        return
    for value, gradient in zip(values, gradients, strict=True):
        value.grad = gradient
    optimizer = adam(values)
    optimizer.step()
    yield _AdamRun(optimizer, optimizer.step, lambda: values)


@_by_keys("store: create, init, pull and close", peer="clones")
def _init(is_ours: bool, count: int) -> Calls:
    values = small_tensors(count)

    def ours() -> list[Tensor]:
        with _store(values) as (store, keys):
            return store.pull(keys)

    def theirs() -> list[Tensor]:
        stored = [each.clone() for each in values]
        return [each.clone() for each in stored]

    yield ours if is_ours else theirs


@_by_keys("store: push with Adam", peer="fused Adam")
def _push(is_ours: bool, count: int) -> Calls:
    with _trained(is_ours, count) as run:
        yield CallWithEffect(run.step, read=run.values)


@_by_keys("store: push and pull, a call a key", peer="copy_ and clone")
def _one_by_one(is_ours: bool, count: int) -> Calls:
    stored = small_tensors(count)
    values = small_tensors(count)
    with _store(stored) as (store, keys):

        def ours() -> list[Tensor]:
            pulled = []
            for key in keys:
                store.push(key, values[key])
                pulled.append(store.pull(key))
            return pulled

        yield ours if is_ours else lambda: [stored[key].copy_(values[key]).clone() for key in keys]


@_by_keys("store: set_updater", peer="a loop")
def _updater(is_ours: bool, count: int) -> Calls:
    stored = small_tensors(count)
    values = small_tensors(count)
    with _store(stored) as (store, keys):
        store.set_updater(lambda _, summed, value: value.add_(summed))
        if is_ours:
            yield CallWithEffect(partial(store.push, keys, values), read=partial(store.pull, keys))
        else:
            yield lambda: [stored[key].add_(values[key]) for key in keys]


@_by_floats("store: push from three devices", peer="torch.add")
def _devices(is_ours: bool, count: int) -> Calls:
    stored, *values = torch.rand(4, count)
    with _store([stored]) as (store, _):
        if is_ours:
            yield CallWithEffect(partial(store.push, 0, values), read=partial(store.pull, 0))
        else:
            yield lambda: torch.add(values[0], values[1], out=stored).add_(values[2])


@_by_floats("store: pull", peer="copy_")
def _pull(is_ours: bool, count: int) -> Calls:
    stored, out = torch.rand(2, count)
    with _store([stored]) as (store, _):
        yield partial(store.pull, 0, out) if is_ours else partial(out.copy_, stored)


@_by_floats("store: push with 2bit compression", peer="PyTorch's operations")
def _compression(is_ours: bool, count: int) -> Calls:
    gradient = torch.randn(count)
    stored = torch.zeros(count)
    residual = torch.zeros(count)

    def theirs() -> Tensor:
        torch.mul(residual.add_(gradient).mul(2).trunc_().clamp_(-1, 1), 0.5, out=stored)
        residual.sub_(stored)
        return stored

    with _store([stored]) as (store, _):
        store.set_gradient_compression({"type": "2bit"})
        if is_ours:
            yield CallWithEffect(partial(store.push, 0, gradient), read=partial(store.pull, 0))
        else:
            yield theirs


@pair("store: row_sparse_pull", peer="unique, index_select", unit="ids", small=7, large=5_003)
def _row_pull(is_ours: bool, count: int) -> Calls:
    stored = torch.rand(_HEIGHT, TINY_WIDTH)
    ids = torch.randint(_HEIGHT, (count,))
    with _store([stored]) as (store, _):
        if is_ours:
            yield lambda: store.row_sparse_pull(0, ids).values
        else:
            yield lambda: stored.index_select(0, ids.unique())


@pair("store: sparse push with Adagrad", peer="Adagrad", unit="ids", small=7, large=3_001)
def _row_push(is_ours: bool, count: int) -> Calls:
    stored = torch.rand(_HEIGHT, TINY_WIDTH)
    rows = paceline.SparseRows(torch.randint(_HEIGHT, (count,)), torch.rand(count, TINY_WIDTH), _HEIGHT)
    if is_ours:
        with _store([stored]) as (store, _):
            store.set_optimizer("adagrad", eps=0.1)
            yield CallWithEffect(partial(store.push, 0, rows), read=lambda: store.pull(0)[rows.ids])
    else:
        stored.grad = rows.to_sparse()
        with torch.sparse.check_sparse_tensor_invariants(False):
            yield CallWithEffect(torch.optim.Adagrad([stored], eps=0.1).step, read=lambda: stored[rows.ids])


@_by_keys("store: save and load optimizer states", peer="torch.save, torch.load", large=31)
def _states(is_ours: bool, count: int) -> Calls:
    with _trained(is_ours, count) as run:

        def call() -> None:
            if is_ours:
                run.owner.save_optimizer_states("states")
                run.owner.load_optimizer_states("states")
            else:
                save_durably(run.owner.state_dict(), "states")
                run.owner.load_state_dict(torch.load("states"))

        yield CallWithEffect(call, read=run.values_after_step)


@_by_keys("store: state_dict and load_state_dict", peer="Adam's, copied", large=31)
def _state_dict(is_ours: bool, count: int) -> Calls:
    with _trained(is_ours, count) as run:
        state = run.owner.state_dict if is_ours else lambda: copy.deepcopy(run.owner.state_dict())
        yield CallWithEffect(lambda: run.owner.load_state_dict(state()), read=run.values_after_step)


@_by_keys("store: dist_sync pushpull", peer="one all_reduce", ranks=JOB)
def _round(is_ours: bool, count: int) -> Calls:
    values = [each + dist.get_rank() for each in small_tensors(count)]
    outs = small_tensors(count)

    def theirs() -> list[Tensor]:
        stacked = torch.stack(values)
        dist.all_reduce(stacked)
        return [out.copy_(part) for out, part in zip(outs, stacked, strict=True)]

    with _store(values, "dist_sync" if is_ours else "local") as (store, keys):
        yield partial(store.pushpull, keys, values, outs) if is_ours else theirs
