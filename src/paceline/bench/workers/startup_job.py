"""A user's script in `paceline bench startup`. After one step, rank 0 prints the sum of the parameters.

Its first argument is "executor" or "ddp" under a launcher, or else "launch" or "spawn" and the workers.
"""

import sys
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import paceline
from paceline.bench.models.networks import mlp


def step(is_ours: bool) -> None:
    """Train a small perceptron for one step, with the executor or with DDP."""
    torch.manual_seed(0)
    model = mlp(64, 256, 256, 10)
    rank = paceline.rank() if is_ours else dist.get_rank()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    x = torch.randn(64, 64) + rank
    y = torch.randint(10, (64,))
    if is_ours:
        executor = paceline.ParallelExecutor(model, optimizer)
        executor.step(F.cross_entropy(model(x), y))
    else:
        ddp = DistributedDataParallel(model)
        F.cross_entropy(ddp(x), y).backward()
        optimizer.step()
    if rank == 0:
        print(sum(each.detach().double().sum().item() for each in model.parameters()), flush=True)


def _step_on_gloo(rank: int = -1, world_size: int = -1, init_method: str = "env://") -> None:
    dist.init_process_group("gloo", init_method, world_size=world_size, rank=rank)
    step(is_ours=False)
    dist.barrier()  # Or Gloo's threads may still hold the step's work at exit, which aborts.
    dist.destroy_process_group()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["executor"]:
            step(is_ours=True)
        case ["ddp"]:
            _step_on_gloo()
        case ["launch", workers]:
            paceline.launch(step, True, workers=int(workers))
        case ["spawn", workers]:
            with tempfile.TemporaryDirectory() as folder:
                args = int(workers), f"file://{folder}/store"
                torch.multiprocessing.spawn(_step_on_gloo, args, nprocs=int(workers))
