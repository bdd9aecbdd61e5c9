"""What `paceline bench gpu` times. Each `time_` function returns our timing first, and then the peer's."""

import copy
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import paceline
from paceline import gpu, kvstore
from paceline.bench.harness.case import OURS
from paceline.bench.harness.timing import Timings, interleave
from paceline.bench.models.shapes import resnet_50
from paceline.bench.models.workloads import SYNTHETIC, plain_step
from paceline.kernels import compress

_REPETITION_SECONDS = 0.3
_WARM_UP_CALLS = 3
_THRESHOLD = 0.5  # Of two-bit compression.


def describe_machine() -> str:
    """The number and model of the GPUs, and PyTorch's version."""
    return f"{gpu.count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}"


def time_training(model: str, repetitions: int) -> Timings:
    """A step of the executor beside one of DDP on NCCL, in a job with a rank on each GPU."""
    timings, *_ = paceline.launch(_time_training_on_rank, model, repetitions)
    return timings


@torch.no_grad()
def time_cuda_graph(repetitions: int) -> Timings:
    """A captured program as a CUDA graph, beside its module."""
    model = SYNTHETIC["small-mlp"]().model.cuda().eval()
    x = torch.randn(64, 64, device="cuda")
    graph = paceline.Program.capture(model, x).cuda_graph(x)
    torch.testing.assert_close(graph(x), model(x))
    return _time_calls({OURS: partial(graph, x), "the module": partial(model, x)}, repetitions)


def time_pushes(repetitions: int) -> Timings:
    """One push of all ResNet-50's gradients to the `nccl` store, beside a push for each."""
    devices = list(map(gpu.device, range(gpu.count())))
    gradients = [[torch.randn(shape, device=device) for device in devices] for shape in resnet_50()]
    keys = list(range(len(gradients)))
    with kvstore.create("nccl") as store:
        store.init(keys, gradients)
        calls: dict[str, Callable[[], object]] = {
            OURS: partial(store.push, keys, gradients),
            "one call a key": lambda: list(map(store.push, keys, gradients)),
        }
        return _time_calls(calls, repetitions)


def time_compression(repetitions: int) -> Timings:
    """The kernel of two-bit compression, beside the same in PyTorch's operations."""
    gradient = torch.randn(16 << 20, device="cuda")
    our_residual = torch.zeros_like(gradient)
    residual = torch.zeros_like(gradient)
    shifts = torch.arange(0, 8, 2, dtype=torch.uint8, device="cuda")

    def theirs() -> Tensor:
        residual.add_(gradient)
        up = (residual >= _THRESHOLD).view(torch.uint8)
        down = (residual <= -_THRESHOLD).view(torch.uint8)
        residual.sub_(up, alpha=_THRESHOLD).add_(down, alpha=_THRESHOLD)
        return (up.add_(down, alpha=2).view(-1, 4) << shifts).sum(1, dtype=torch.uint8)

    ours = partial(compress.encode, gradient, our_residual, _THRESHOLD)
    torch.testing.assert_close(ours(), theirs())
    return _time_calls({OURS: ours, "PyTorch's operations": theirs}, repetitions)


def _time_training_on_rank(model: str, repetitions: int) -> Timings:
    """Both read the loss at each step, use fused Adam, and normalise over each rank's share."""
    ours = SYNTHETIC[model]()
    ours.model.cuda()
    theirs = copy.deepcopy(ours)
    generator = torch.Generator().manual_seed(dist.get_rank())
    batch = tuple(part.cuda() for part in ours.batch(generator))
    our_optimizers = ours.optimizers(fused=True)
    their_optimizers = theirs.optimizers(fused=True)
    nccl = dist.new_group(backend="nccl")
    ddp = DistributedDataParallel(theirs.model, process_group=nccl, gradient_as_bucket_view=True)

    def step_ddp() -> float:
        loss = theirs.loss(ddp, batch)
        plain_step(their_optimizers, loss)
        return loss.item()

    def time_executor(steps: int) -> float:
        # It is closed between repetitions, since an open executor would slow the peer's reductions.
        with paceline.ParallelExecutor(ours.model, our_optimizers, batch_norm="local") as executor:
            return _time_slowest_rank(lambda: executor.step(ours.loss(ours.model, batch)), steps)

    time_ddp = partial(_time_slowest_rank, step_ddp)
    return interleave({OURS: time_executor, "DDP + NCCL": time_ddp}, repetitions, _REPETITION_SECONDS)


def _time_slowest_rank(step: Callable[[], object], steps: int) -> float:
    """The seconds of a step. All ranks get one answer, so that all choose the same number of steps."""
    _synchronized_seconds(step, _WARM_UP_CALLS)
    dist.barrier()
    seconds = torch.tensor(_synchronized_seconds(step, steps))
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def _time_calls(calls: Mapping[str, Callable[[], object]], repetitions: int) -> Timings:
    for call in calls.values():
        _synchronized_seconds(call, _WARM_UP_CALLS)
    timers = {name: partial(_synchronized_seconds, call) for name, call in calls.items()}
    return interleave(timers, repetitions, _REPETITION_SECONDS)


def _synchronized_seconds(call: Callable[[], object], calls: int) -> float:
    """The mean seconds of a call, including the work that it queued on the GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls
