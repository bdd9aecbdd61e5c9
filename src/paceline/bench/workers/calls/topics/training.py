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
from paceline.bench.models.networks import TINY_WIDTH, TinyLayers
from paceline.bench.workers.calls.inputs import adam
from paceline.bench.workers.calls.pairs import JOB, Calls, CallWithEffect, pair
from paceline.kernels.fast.allocator import tuned_allocator

_by_layers = partial(pair, peer="DDP", unit="layers", small=2, large=19, ranks=JOB)


class _EitherTrainer:
    """One model, trained by the executor or by tuned DDP. Its loss is the sum of `terms` means."""

    def __init__(
        self, is_ours: bool, layers: int, optimizer: Callable[..., Any] = adam, terms: int = 1, **options: Any
    ) -> None:
        self.model = TinyLayers(layers)
        self.optimizer = optimizer(self.model.parameters())
        self._x = torch.randn(13, TINY_WIDTH) + dist.get_rank()
        self._targets = list(torch.randn(terms, 13, TINY_WIDTH))
        self._is_ours = is_ours
        self._options = options

    @contextlib.contextmanager
    def open(self) -> Iterator["_EitherTrainer"]:
        """Keep the executor open, or the model wrapped in DDP, for the length of a block."""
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
        """Make one update. With `by_hand`, the executor only reduces, and the optimizer is called here."""
        if self._is_ours:
            for _ in range(micro_batches - 1):
                self.executor.accumulate(self._loss(self.model))
            finish = self.executor.backward if by_hand else self.executor.step
            finish(self._loss(self.model))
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
        """Prepare `step` with these options as the call to time, which is checked by the model's state."""
        with self.open():
            yield CallWithEffect(partial(self.step, **options), read=self.model.state_dict)

    def _loss(self, model: nn.Module) -> Tensor:
        output = model(self._x)
        first, *others = (F.mse_loss(output, target) for target in self._targets)
        return sum(others, first)


@_by_layers("executor: make, step once and close")
def _making(is_ours: bool, layers: int) -> Calls:
    trainer = _EitherTrainer(is_ours, layers)

    def call() -> None:
        with trainer.open():
            trainer.step()

    yield CallWithEffect(call, read=trainer.model.state_dict)


@_by_layers("executor: step")
def _step(is_ours: bool, layers: int) -> Calls:
    return _EitherTrainer(is_ours, layers).steps()


@_by_layers("executor: step with max_grad_norm")
def _clipping(is_ours: bool, layers: int) -> Calls:
    return _EitherTrainer(is_ours, layers, max_grad_norm=0.01).steps()


@_by_layers("executor: step with Adamax")
def _optimizer_without_a_rule(is_ours: bool, layers: int) -> Calls:
    return _EitherTrainer(is_ours, layers, partial(torch.optim.Adamax, eps=1e-3, foreach=True)).steps()


@_by_layers("executor: step with a group a parameter")
def _groups(is_ours: bool, layers: int) -> Calls:
    return _EitherTrainer(
        is_ours, layers, lambda params: adam([{"params": [each]} for each in params])
    ).steps()


@_by_layers("executor: step with fp16 compression")
def _compression(is_ours: bool, layers: int) -> Calls:
    return _EitherTrainer(is_ours, layers, compression={"type": "fp16"}).steps()


@_by_layers("executor: step through a parameter server")
def _served(is_ours: bool, layers: int) -> Calls:
    return _EitherTrainer(is_ours, layers, strategy="parameter_server").steps()


@_by_layers("executor: backward")
def _backward(is_ours: bool, layers: int) -> Calls:
    return _EitherTrainer(is_ours, layers).steps(by_hand=True)


@pair("executor: accumulate", peer="DDP, no_sync", unit="micro-batches", small=2, large=11, ranks=JOB)
def _accumulate(is_ours: bool, count: int) -> Calls:
    return _EitherTrainer(is_ours, 5).steps(micro_batches=count)


@pair("executor: a loss of many means", peer="DDP", unit="means", small=2, large=23, ranks=JOB)
def _terms(is_ours: bool, count: int) -> Calls:
    return _EitherTrainer(is_ours, 2, terms=count).steps()


@_by_layers("executor: optimizer.state_dict")
def _state(is_ours: bool, layers: int) -> Calls:
    with _EitherTrainer(is_ours, layers).open() as trainer:
        trainer.step()
        yield CallWithEffect(
            trainer.optimizer.state_dict,
            read=lambda: [each["exp_avg"] for each in trainer.optimizer.state.values()],
        )


@_by_layers("executor: load_state_dict and step")
def _loading(is_ours: bool, layers: int) -> Calls:
    with _EitherTrainer(is_ours, layers).open() as trainer:
        trainer.step()
        state = copy.deepcopy(trainer.optimizer.state_dict())

        def call() -> None:
            trainer.optimizer.load_state_dict(state)
            trainer.step()

        yield CallWithEffect(call, read=trainer.model.state_dict)


def _epochs(is_ours: bool, ours: Any, theirs: Callable[[], Any]) -> Calls:
    """An epoch over `executor.batches(ours)` or over `theirs()`, checked by the sum of all ranks' samples."""
    with _EitherTrainer(is_ours, 1).open() as trainer:

        def epoch() -> Tensor:
            total = torch.zeros((), dtype=torch.int64)
            batches = trainer.executor.batches(ours) if is_ours else theirs()
            for (samples,) in batches:
                total += samples.sum()
            return total

        def read() -> Tensor:
            total = epoch()
            dist.all_reduce(total)
            return total

        yield CallWithEffect(epoch, read=read)


@pair(
    "executor: batches of a DataLoader",
    peer="DistributedSampler",
    unit="batches",
    small=3,
    large=37,
    ranks=JOB,
)
def _loader(is_ours: bool, count: int) -> Calls:
    size = dist.get_world_size()
    data = TensorDataset(torch.randint(1000, (count * 13 * size, TINY_WIDTH)))
    theirs = DataLoader(data, 13, sampler=DistributedSampler(data))
    return _epochs(is_ours, DataLoader(data, 13 * size, shuffle=True), lambda: theirs)


@pair("executor: batches of a list", peer="tensor_split", unit="batches", small=3, large=113, ranks=JOB)
def _listed(is_ours: bool, count: int) -> Calls:
    data = [(torch.randint(1000, (29, TINY_WIDTH)),) for _ in range(count)]
    rank = dist.get_rank()
    size = dist.get_world_size()
    return _epochs(is_ours, data, lambda: ((x.tensor_split(size)[rank],) for (x,) in data))


def _all_gather(own: Tensor) -> Tensor:
    joint = torch.empty(dist.get_world_size() * len(own), TINY_WIDTH)
    dist.all_gather(list(joint.split(len(own))), own)
    return joint


@pair("executor: fetch", peer="all_gather", unit="rows", small=3, large=2_311, ranks=JOB)
def _fetch(is_ours: bool, rows: int) -> Calls:
    own = torch.rand(rows, TINY_WIDTH) + dist.get_rank()
    with _EitherTrainer(is_ours, 1).open() as trainer:
        if is_ours:
            for _ in trainer.executor.batches([own], sharded=True):  # The call is timed inside its one batch.
                yield partial(trainer.executor.fetch, own)
        else:
            yield partial(_all_gather, own)


@pair(
    "executor: gather and its backward",
    peer="all_gather, all_reduce",
    unit="rows",
    small=3,
    large=2_311,
    ranks=JOB,
)
def _gather(is_ours: bool, rows: int) -> Calls:
    own = (torch.rand(rows, TINY_WIDTH) + dist.get_rank()).requires_grad_(is_ours)
    gradient = torch.rand(dist.get_world_size() * rows, TINY_WIDTH)

    def ours() -> tuple[Tensor, ...]:
        joint = paceline.gather(own)
        return joint, *torch.autograd.grad(joint, own, gradient)

    def theirs() -> tuple[Tensor, ...]:
        total = gradient.clone()
        dist.all_reduce(total)
        return _all_gather(own), total.split(rows)[dist.get_rank()]

    with _EitherTrainer(is_ours, 1).open():
        yield ours if is_ours else theirs
