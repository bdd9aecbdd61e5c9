"""Paceline on GPUs, each part beside what it replaces."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from rich.console import Console
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import paceline
from paceline import gpu, kvstore
from paceline.bench.harness.columns import table
from paceline.bench.harness.pool import Timing, interleave, versus
from paceline.bench.models import MODELS, step_plainly
from paceline.bench.workers.store.base import resnet_50
from paceline.errors import Unavailable
from paceline.kernels import compress

_SECONDS = 0.3  # Of each turn.
_THRESHOLD = 0.5

Timings = dict[str, Timing]  # Ours, and then the peer's.


def run(models: Sequence[str], turns: int, console: Console) -> Iterator[dict[str, Any]]:
    if not gpu.count():
        raise Unavailable("PyTorch sees no GPU here")
    cases: dict[str, tuple[float, Callable[[int], Timings]]] = {
        **{f"a step of {name}": (1, partial(_training, name)) for name in models},
        "a small captured model": (2, _program),
        "pushes of ResNet-50's gradients": (2, _pushes),
        "two-bit compression of 64 MiB": (3, _compression),
    }
    lines = []
    for case, (target, measure) in cases.items():
        (_, ours), (peer, theirs) = (timings := measure(turns)).items()
        (lead,) = versus(case, timings, *timings)
        times = [f"{1e3 * timing.median:.3f} ms" for timing in (ours, theirs)]
        lines.append([case, *times, peer, f"{lead['speed']:.2f}x", f"{target}x"])
        figures = {"ours": ours.turns, "theirs": theirs.turns, "target": target, "comparisons": [lead]}
        yield {"case": case, "peer": peer, **figures}
    title = f"{gpu.count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}"
    console.print(table(title, ["", "Paceline", "Peer", "Which is", "Speed", "Target"], lines))


def _seconds_each(call: Callable[[], object], repeats: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def _compare(calls: dict[str, Callable[[], object]], turns: int) -> Timings:
    for call in calls.values():
        _seconds_each(call, 3)
    return interleave({name: partial(_seconds_each, call) for name, call in calls.items()}, turns, _SECONDS)


def _training(name: str, turns: int) -> Timings:
    return paceline.launch(_train, name, turns)[0]


def _train(name: str, turns: int) -> Timings:
    """Both read the loss at each step, use fused Adam, and normalise over each rank's share."""
    ours = MODELS[name]()
    ours.model.cuda()
    theirs, generator = copy.deepcopy(ours), torch.Generator().manual_seed(dist.get_rank())
    batch = tuple(part.cuda() for part in ours.batch(generator))
    own_optimizers, optimizers = ours.optimizers(fused=True), theirs.optimizers(fused=True)
    nccl = dist.new_group(backend="nccl")
    ddp = DistributedDataParallel(theirs.model, process_group=nccl, gradient_as_bucket_view=True)

    def step_ddp() -> float:
        step_plainly(optimizers, loss := theirs.loss(ddp, batch))
        return loss.item()

    def time_steps(step: Callable[[], float], steps: int) -> float:
        """The slowest rank's, so that all choose the same number of steps."""
        _seconds_each(step, 3)
        dist.barrier()
        dist.all_reduce(seconds := torch.tensor(_seconds_each(step, steps)), dist.ReduceOp.MAX)
        return seconds.item()

    def time_executor(steps: int) -> float:  # An open executor would slow the peer's reductions.
        with paceline.ParallelExecutor(ours.model, own_optimizers, batch_norm="local") as executor:
            return time_steps(lambda: executor.step(ours.loss(ours.model, batch)), steps)

    return interleave({"ours": time_executor, "DDP + NCCL": partial(time_steps, step_ddp)}, turns, _SECONDS)


@torch.no_grad()
def _program(turns: int) -> Timings:
    model, x = MODELS["small-mlp"]().model.cuda().eval(), torch.randn(64, 64, device="cuda")
    graph = paceline.Program.capture(model, x).cuda_graph(x)
    torch.testing.assert_close(graph(x), model(x))
    return _compare({"ours": partial(graph, x), "the module": partial(model, x)}, turns)


def _pushes(turns: int) -> Timings:
    devices = list(map(gpu.device, range(gpu.count())))
    gradients = [[torch.randn(shape, device=device) for device in devices] for shape in resnet_50()]
    keys = list(range(len(gradients)))
    with kvstore.create("nccl") as store:
        store.init(keys, gradients)
        calls: dict[str, Callable[[], object]] = {
            "ours": partial(store.push, keys, gradients),
            "one call a key": lambda: list(map(store.push, keys, gradients)),
        }
        return _compare(calls, turns)


def _compression(turns: int) -> Timings:
    gradient = torch.randn(16 << 20, device="cuda")
    own, theirs = torch.zeros_like(gradient), torch.zeros_like(gradient)
    shifts = torch.arange(0, 8, 2, dtype=torch.uint8, device="cuda")

    def in_pytorch() -> Tensor:
        theirs.add_(gradient)
        up, down = (theirs >= _THRESHOLD).view(torch.uint8), (theirs <= -_THRESHOLD).view(torch.uint8)
        theirs.sub_(up, alpha=_THRESHOLD).add_(down, alpha=_THRESHOLD)
        return (up.add_(down, alpha=2).view(-1, 4) << shifts).sum(1, dtype=torch.uint8)

    ours = partial(compress.encode, gradient, own, _THRESHOLD)
    torch.testing.assert_close(ours(), in_pytorch())
    return _compare({"ours": ours, "PyTorch's operations": in_pytorch}, turns)
