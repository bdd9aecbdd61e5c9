"""PyTorch's own distributed tools, unchanged, on our backend: each against one plain process."""

import copy
import inspect
import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from support import ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP

from paceline import PeerError
from paceline.collectives.process_group import ProcessGroupPaceline


def network(sparse=False):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(20, 16, sparse=sparse), nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))


def train(model, optimizer, part=slice(None), steps=3):
    for batch in torch.randint(20, (3, 12), generator=torch.Generator().manual_seed(1))[:steps]:
        optimizer.zero_grad()
        model(batch[part]).square().mean().backward()
        optimizer.step()


def share():
    return slice(dist.get_rank(), None, dist.get_world_size())


def assert_as_one_process(parameters, kind=torch.optim.SGD, **tolerances):
    alone = network()
    train(alone, kind(alone.parameters(), lr=0.1))
    torch.testing.assert_close(list(parameters), list(alone.parameters()), **tolerances)
    assert dist.group.WORLD._gloo._get_sequence_number_for_group() == 0


@pytest.mark.parametrize("variant", ["plain", "sparse", "unused", "hook", "fp16", "powerSGD"])
def test_ddp(variant):
    def main():
        model = DDP(
            network(variant == "sparse"),
            find_unused_parameters=variant == "unused",
            bucket_cap_mb=0.001 if variant != "powerSGD" else 25,
        )
        hooks = {
            "hook": (None, default_hooks.allreduce_hook),
            "fp16": (None, default_hooks.fp16_compress_hook),
            "powerSGD": (
                powerSGD_hook.PowerSGDState(None, 16, 2, min_compression_rate=0.1),
                powerSGD_hook.powerSGD_hook,
            ),
        }
        if variant in hooks:
            model.register_comm_hook(*hooks[variant])
        train(model, torch.optim.SGD(model.parameters(), lr=0.1), share())
        assert_as_one_process(
            model.parameters(), atol=1e-3 if variant in ("fp16", "powerSGD") else 1e-6, rtol=0
        )

    ranks.run(main, ranks=3)


def test_ddp_join_gives_what_it_gives_on_gloo():
    def main():
        model = DDP(network())
        with model.join():
            train(model, torch.optim.SGD(model.parameters(), lr=0.1), share(), steps=1 + 2 * dist.get_rank())
        return [parameter.detach() for parameter in model.parameters()]

    torch.testing.assert_close(ranks.run(main), ranks.run(main, backend="gloo"))


def test_ddp_raises_when_a_peer_is_gone():
    def main():
        model = DDP(network())
        if dist.get_rank() == 0:
            with pytest.raises((RuntimeError, PeerError), match="rank 1 left the group"):
                train(model, torch.optim.SGD(model.parameters(), lr=0.1))

    ranks.run(main)


def test_zero_redundancy_optimizer():
    def main():
        model = DDP(network())
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adagrad, lr=0.1)
        train(model, optimizer, share())
        optimizer.consolidate_state_dict()
        assert_as_one_process(model.parameters(), torch.optim.Adagrad, atol=1e-4, rtol=0)

    ranks.run(main)


def test_fsdp2_and_distributed_checkpoints(tmp_path):
    def sharded():
        model, mesh = network(), init_device_mesh("cpu", (3,))
        for module in (*model[:2], model):
            fully_shard(module, mesh=mesh)
        return model

    def main():
        model, loaded = sharded(), sharded()
        train(model, torch.optim.SGD(model.parameters(), lr=0.1), share())
        dcp.save(model.state_dict(), checkpoint_id=tmp_path / "now")
        dcp.async_save(model.state_dict(), checkpoint_id=tmp_path / "later").result()
        for name in ("now", "later"):
            state = copy.deepcopy(loaded.state_dict())
            dcp.load(state, checkpoint_id=tmp_path / name)
            assert_as_one_process(tensor.full_tensor() for tensor in state.values())

    ranks.run(main, ranks=3)


def test_dtensor_on_a_mesh_of_subgroups():
    def main():
        mesh, left, right = init_device_mesh("cpu", (2, 2)), torch.randn(6, 10), torch.randn(10, 7)
        product = distribute_tensor(left, mesh, [Shard(0), Shard(1)]) @ distribute_tensor(
            right, mesh, [Replicate(), Shard(0)]
        )
        torch.testing.assert_close(
            product.redistribute(placements=[Shard(1), Shard(0)]).full_tensor(), left @ right
        )
        assert mesh.get_group(0).name() == "paceline"

    ranks.run(main, ranks=4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_functional_collectives():
    def main():
        group, own = dist.group.WORLD, torch.arange(4.0) + 10 * dist.get_rank()
        pending = functional.all_reduce(own, "max", group)
        dist.all_reduce(pending)
        results = [
            pending,
            functional.all_reduce(own, "sum", group),
            functional.all_gather_tensor(own, 0, group),
            functional.reduce_scatter_tensor(own, "avg", 0, group),
            functional.all_to_all_single(own, None, None, group),
            functional.broadcast(own, 1, group),
        ]
        return [result.tolist() for result in results], group._gloo._get_sequence_number_for_group()

    results, by_gloo = ranks.run(main)[1]
    assert results == [
        [20, 22, 24, 26],
        [10, 12, 14, 16],
        [0, 1, 2, 3, 10, 11, 12, 13],
        [7, 8],
        [2, 3, 12, 13],
        [10, 11, 12, 13],
    ]
    assert by_gloo == 0


def test_object_collectives():
    def main():
        gathered, box = [None] * 3, [{"from": dist.get_rank()}]
        dist.all_gather_object(gathered, "x" * dist.get_rank())
        dist.broadcast_object_list(box, 2)
        return gathered, box

    assert ranks.run(main, ranks=3) == [(["", "x", "xx"], [{"from": 2}])] * 3


def test_every_collective_that_pytorch_calls_is_ours():
    called = set(re.findall(r"work = (?:group|pg)\.(\w+)\(", inspect.getsource(dist.distributed_c10d)))
    assert "allreduce" in called and called - vars(ProcessGroupPaceline).keys() <= {"_end_coalescing"}


def test_a_gather_into_one_tensor():
    def main():
        options, rank = dist.GatherOptions(), dist.get_rank()
        options.rootRank, got, own = 1, torch.zeros(4 * rank), torch.full([2], rank + 1.0)
        if hasattr(dist, "gather_single"):
            dist.gather_single(own, got if rank else None, 1)
        else:
            dist.group.WORLD.gather_single(got, own, options).wait()
        return got.tolist(), dist.group.WORLD._gloo._get_sequence_number_for_group()

    assert ranks.run(main) == [([], 0), ([1, 1, 2, 2], 0)]
