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
    torch.manual_seed(0)
    model, rank = mlp(64, 256, 256, 10), paceline.rank() if is_ours else dist.get_rank()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    x, y = torch.randn(64, 64) + rank, torch.randint(10, (64,))
    if is_ours:
        executor = paceline.ParallelExecutor(model, optimizer)
        executor.step(F.cross_entropy(model(x), y))
    else:
        wrapped = DistributedDataParallel(model)
        F.cross_entropy(wrapped(x), y).backward()
        optimizer.step()
    if rank == 0:
        print(sum(each.detach().double().sum().item() for each in model.parameters()), flush=True)


def _on_gloo(rank: int = -1, size: int = -1, method: str = "env://") -> None:
    dist.init_process_group("gloo", method, world_size=size, rank=rank)
    step(False)
    dist.barrier()  # Or Gloo's threads may still hold the step's work at exit, which aborts.
    dist.destroy_process_group()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["executor"]:
            step(True)
        case ["ddp"]:
            _on_gloo()
        case ["launch", workers]:
            paceline.launch(step, True, workers=int(workers))
        case ["spawn", workers]:
            with tempfile.TemporaryDirectory() as folder:
                torch.multiprocessing.spawn(_on_gloo, (int(workers), f"file://{folder}/store"), int(workers))
