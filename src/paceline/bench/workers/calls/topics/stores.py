"""The KVStore, beside tensors in a dict and PyTorch's optimizers."""

import contextlib
import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import paceline
from paceline.bench.workers.calls.pairs import JOB, WIDTH, Calls, adam, case, small_tensors
from paceline.bench.workers.checkpoint import save_durably

_by_keys = partial(case, unit="keys", small=3, large=113)
_by_floats = partial(case, unit="floats", small=7, large=300_007)
_HEIGHT = 100_003


@contextlib.contextmanager
def _store(values: list[Tensor], type: str = "local") -> Iterator[tuple[Any, list[int]]]:
    with paceline.kvstore.create(type) as store:
        store.init(keys := list(range(len(values))), values)
        yield store, keys


@contextlib.contextmanager
def _trained(is_ours: bool, count: int) -> Iterator[tuple[Any, Any, Any]]:
    """A store or an optimizer that has made one step of Adam; its step; and what gives its values."""
    values, gradients = small_tensors(count), small_tensors(count)
    if is_ours:
        with _store(values) as (store, keys):
            store.set_optimizer("adam", lr=0.01, eps=1e-3)
            store.push(keys, gradients)
            yield store, partial(store.push, keys, gradients), partial(store.pull, keys)
        return
    for value, gradient in zip(values, gradients, strict=True):
        value.grad = gradient
    (optimizer := adam(values)).step()
    yield optimizer, optimizer.step, lambda: values


@_by_keys("store: create, init, pull and close", "clones")
def _init(is_ours: bool, count: int) -> Calls:
    values = small_tensors(count)

    def ours() -> list[Tensor]:
        with _store(values) as (store, keys):
            return store.pull(keys)

    yield ours if is_ours else lambda: [each.clone() for each in [each.clone() for each in values]]


@_by_keys("store: push with Adam", "fused Adam")
def _push(is_ours: bool, count: int) -> Calls:
    with _trained(is_ours, count) as (_, step, read):
        yield step, read


@_by_keys("store: push and pull, a call a key", "copy_ and clone")
def _one_by_one(is_ours: bool, count: int) -> Calls:
    stored, values = small_tensors(count), small_tensors(count)
    with _store(stored) as (store, keys):
        if is_ours:
            yield lambda: [store.push(key, values[key]) or store.pull(key) for key in keys]
        else:
            yield lambda: [stored[key].copy_(values[key]).clone() for key in keys]


@_by_keys("store: set_updater", "a loop")
def _updater(is_ours: bool, count: int) -> Calls:
    stored, values = small_tensors(count), small_tensors(count)
    with _store(stored) as (store, keys):
        store.set_updater(lambda _, summed, value: value.add_(summed))
        if is_ours:
            yield partial(store.push, keys, values), partial(store.pull, keys)
        else:
            yield lambda: [stored[key].add_(values[key]) for key in keys]


@_by_floats("store: push from three devices", "torch.add")
def _devices(is_ours: bool, count: int) -> Calls:
    stored, *values = torch.rand(4, count)
    with _store([stored]) as (store, _):
        if is_ours:
            yield partial(store.push, 0, values), partial(store.pull, 0)
        else:
            yield lambda: torch.add(values[0], values[1], out=stored).add_(values[2])


@_by_floats("store: pull", "copy_")
def _pull(is_ours: bool, count: int) -> Calls:
    stored, out = torch.rand(2, count)
    with _store([stored]) as (store, _):
        yield partial(store.pull, 0, out) if is_ours else partial(out.copy_, stored)


@_by_floats("store: push with 2bit compression", "PyTorch's operations")
def _compression(is_ours: bool, count: int) -> Calls:
    gradient, stored, residual = torch.randn(count), torch.zeros(count), torch.zeros(count)

    def theirs() -> Tensor:
        torch.mul(residual.add_(gradient).mul(2).trunc_().clamp_(-1, 1), 0.5, out=stored)
        residual.sub_(stored)
        return stored

    with _store([stored]) as (store, _):
        store.set_gradient_compression({"type": "2bit"})
        yield (partial(store.push, 0, gradient), partial(store.pull, 0)) if is_ours else theirs


@case("store: row_sparse_pull", "unique, index_select", "ids", 7, 5_003)
def _row_pull(is_ours: bool, count: int) -> Calls:
    stored, ids = torch.rand(_HEIGHT, WIDTH), torch.randint(_HEIGHT, (count,))
    with _store([stored]) as (store, _):
        yield (
            lambda: store.row_sparse_pull(0, ids).values if is_ours else stored.index_select(0, ids.unique())
        )


@case("store: sparse push with Adagrad", "Adagrad", "ids", 7, 3_001)
def _row_push(is_ours: bool, count: int) -> Calls:
    stored = torch.rand(_HEIGHT, WIDTH)
    rows = paceline.SparseRows(torch.randint(_HEIGHT, (count,)), torch.rand(count, WIDTH), _HEIGHT)
    if is_ours:
        with _store([stored]) as (store, _):
            store.set_optimizer("adagrad", eps=0.1)
            yield partial(store.push, 0, rows), lambda: store.pull(0)[rows.ids]
    else:
        stored.grad = rows.to_sparse()
        with torch.sparse.check_sparse_tensor_invariants(False):
            yield torch.optim.Adagrad([stored], eps=0.1).step, lambda: stored[rows.ids]


@_by_keys("store: save and load optimizer states", "torch.save, torch.load", large=31)
def _states(is_ours: bool, count: int) -> Calls:
    with _trained(is_ours, count) as (holder, step, read):

        def call() -> None:
            if is_ours:
                holder.save_optimizer_states("states")
                holder.load_optimizer_states("states")
            else:
                save_durably(holder.state_dict(), "states")
                holder.load_state_dict(torch.load("states"))

        yield call, lambda: step() or read()


@_by_keys("store: state_dict and load_state_dict", "Adam's, copied", large=31)
def _state_dict(is_ours: bool, count: int) -> Calls:
    with _trained(is_ours, count) as (holder, step, read):
        state = holder.state_dict if is_ours else lambda: copy.deepcopy(holder.state_dict())
        yield lambda: holder.load_state_dict(state()), lambda: step() or read()


@_by_keys("store: dist_sync pushpull", "one all_reduce", ranks=JOB)
def _round(is_ours: bool, count: int) -> Calls:
    values, outs = [each + dist.get_rank() for each in small_tensors(count)], small_tensors(count)

    def theirs() -> list[Tensor]:
        dist.all_reduce(joint := torch.stack(values))
        return [out.copy_(part) for out, part in zip(outs, joint, strict=True)]

    with _store(values, "dist_sync" if is_ours else "local") as (store, keys):
        yield partial(store.pushpull, keys, values, outs) if is_ours else theirs
