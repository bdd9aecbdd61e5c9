"""The executor, beside DDP on Gloo."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import paceline
from paceline.bench.workers.calls.pairs import JOB, WIDTH, Calls, Layers, adam, case
from paceline.kernels.fast.allocator import tuned_allocator

_by_layers = partial(case, peer="DDP", unit="layers", small=2, large=19, ranks=JOB)


class _Trainer:
    """One model, trained by the executor or by tuned DDP. Its loss is the sum of `terms` means."""

    def __init__(
        self, is_ours: bool, layers: int, optimizer: Callable[..., Any] = adam, terms: int = 1, **options: Any
    ) -> None:
        self.model = Layers(layers)
        self.optimizer = optimizer(self.model.parameters())
        self._x, self._targets = torch.randn(13, WIDTH) + dist.get_rank(), list(torch.randn(terms, 13, WIDTH))
        self._is_ours, self._options = is_ours, options

    @contextlib.contextmanager
    def open(self) -> Iterator["_Trainer"]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(tuned_allocator())
            if self._is_ours:
                self.executor = stack.enter_context(
                    paceline.ParallelExecutor(self.model, self.optimizer, **self._options)
                )
            else:
                self._ddp = DistributedDataParallel(self.model, gradient_as_bucket_view=True)
                if "compression" in self._options:
                    self._ddp.register_comm_hook(None, fp16_compress_hook)
            yield self

    def step(self, micro_batches: int = 1, by_hand: bool = False) -> None:
        if self._is_ours:
            for _ in range(micro_batches - 1):
                self.executor.accumulate(self._loss(self.model))
            (self.executor.backward if by_hand else self.executor.step)(self._loss(self.model))
        else:
            for _ in range(micro_batches - 1):
                with self._ddp.no_sync():
                    (self._loss(self._ddp) / micro_batches).backward()
            (self._loss(self._ddp) / micro_batches).backward()
            if "max_grad_norm" in self._options:
                nn.utils.clip_grad_norm_(
                    self.model.parameters(), self._options["max_grad_norm"], foreach=True
                )
        if by_hand or not self._is_ours:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def steps(self, **options: Any) -> Calls:
        with self.open():
            yield partial(self.step, **options), self.model.state_dict

    def _loss(self, model: nn.Module) -> Tensor:
        output = model(self._x)
        first, *others = (F.mse_loss(output, target) for target in self._targets)
        return sum(others, first)


@_by_layers("executor: make, step once and close")
def _making(is_ours: bool, layers: int) -> Calls:
    trainer = _Trainer(is_ours, layers)

    def call() -> None:
        with trainer.open():
            trainer.step()

    yield call, trainer.model.state_dict


@_by_layers("executor: step")
def _step(is_ours: bool, layers: int) -> Calls:
    return _Trainer(is_ours, layers).steps()


@_by_layers("executor: step with max_grad_norm")
def _clipping(is_ours: bool, layers: int) -> Calls:
    return _Trainer(is_ours, layers, max_grad_norm=0.01).steps()


@_by_layers("executor: step with Adamax")
def _other_optimizer(is_ours: bool, layers: int) -> Calls:
    return _Trainer(is_ours, layers, partial(torch.optim.Adamax, eps=1e-3, foreach=True)).steps()


@_by_layers("executor: step with a group a parameter")
def _groups(is_ours: bool, layers: int) -> Calls:
    return _Trainer(is_ours, layers, lambda all: adam([{"params": [each]} for each in all])).steps()


@_by_layers("executor: step with fp16 compression")
def _compression(is_ours: bool, layers: int) -> Calls:
    return _Trainer(is_ours, layers, compression={"type": "fp16"}).steps()


@_by_layers("executor: step through a parameter server")
def _served(is_ours: bool, layers: int) -> Calls:
    return _Trainer(is_ours, layers, strategy="parameter_server").steps()


@_by_layers("executor: backward")
def _backward(is_ours: bool, layers: int) -> Calls:
    return _Trainer(is_ours, layers).steps(by_hand=True)


@case("executor: accumulate", "DDP, no_sync", "micro-batches", 2, 11, JOB)
def _accumulate(is_ours: bool, count: int) -> Calls:
    return _Trainer(is_ours, 5).steps(micro_batches=count)


@case("executor: a loss of many means", "DDP", "means", 2, 23, JOB)
def _terms(is_ours: bool, count: int) -> Calls:
    return _Trainer(is_ours, 2, terms=count).steps()


@_by_layers("executor: optimizer.state_dict")
def _state(is_ours: bool, layers: int) -> Calls:
    with _Trainer(is_ours, layers).open() as trainer:
        trainer.step()
        yield (
            trainer.optimizer.state_dict,
            lambda: [each["exp_avg"] for each in trainer.optimizer.state.values()],
        )


@_by_layers("executor: load_state_dict and step")
def _loading(is_ours: bool, layers: int) -> Calls:
    with _Trainer(is_ours, layers).open() as trainer:
        trainer.step()
        state = copy.deepcopy(trainer.optimizer.state_dict())

        def call() -> None:
            trainer.optimizer.load_state_dict(state)
            trainer.step()

        yield call, trainer.model.state_dict


def _epochs(is_ours: bool, ours: Any, theirs: Callable[[], Any]) -> Calls:
    """An epoch gives the sum of all ranks' samples."""
    with _Trainer(is_ours, 1).open() as trainer:

        def epoch() -> Tensor:
            total = torch.zeros((), dtype=torch.int64)
            for (samples,) in trainer.executor.batches(ours) if is_ours else theirs():
                total += samples.sum()
            return total

        def read() -> Tensor:
            dist.all_reduce(total := epoch())
            return total

        yield epoch, read


@case("executor: batches of a DataLoader", "DistributedSampler", "batches", 3, 37, JOB)
def _loader(is_ours: bool, count: int) -> Calls:
    size = dist.get_world_size()
    data = TensorDataset(torch.randint(1000, (count * 13 * size, WIDTH)))
    theirs = DataLoader(data, 13, sampler=DistributedSampler(data))
    return _epochs(is_ours, DataLoader(data, 13 * size, shuffle=True), lambda: theirs)


@case("executor: batches of a list", "tensor_split", "batches", 3, 113, JOB)
def _listed(is_ours: bool, count: int) -> Calls:
    data = [(torch.randint(1000, (29, WIDTH)),) for _ in range(count)]
    rank, size = dist.get_rank(), dist.get_world_size()
    return _epochs(is_ours, data, lambda: ((x.tensor_split(size)[rank],) for (x,) in data))


def _all_gather(own: Tensor) -> Tensor:
    joint = torch.empty(dist.get_world_size() * len(own), WIDTH)
    dist.all_gather(list(joint.split(len(own))), own)
    return joint


@case("executor: fetch", "all_gather", "rows", 3, 2_311, JOB)
def _fetch(is_ours: bool, rows: int) -> Calls:
    own = torch.rand(rows, WIDTH) + dist.get_rank()
    with _Trainer(is_ours, 1).open() as trainer:
        for _ in trainer.executor.batches([own], sharded=True) if is_ours else [own]:
            yield partial(trainer.executor.fetch if is_ours else _all_gather, own)


@case("executor: gather and its backward", "all_gather, all_reduce", "rows", 3, 2_311, JOB)
def _gather(is_ours: bool, rows: int) -> Calls:
    own = (torch.rand(rows, WIDTH) + dist.get_rank()).requires_grad_(is_ours)
    seed = torch.rand(dist.get_world_size() * rows, WIDTH)

    def ours() -> tuple[Tensor, ...]:
        return (joint := paceline.gather(own)), *torch.autograd.grad(joint, own, seed)

    def theirs() -> tuple[Tensor, ...]:
        dist.all_reduce(total := seed.clone())
        return _all_gather(own), total.split(rows)[dist.get_rank()]

    with _Trainer(is_ours, 1).open():
        yield ours if is_ours else theirs
