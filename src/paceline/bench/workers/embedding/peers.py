"""One rank of a peer in `paceline bench embedding`. It needs only PyTorch, NumPy and that peer's library."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from paceline.bench.harness.process_group import join
from paceline.bench.models.workloads import plain_step
from paceline.bench.workers.embedding.base import (
    EPSILON,
    LR,
    SPARSE_FEATURES,
    Dlrm,
    DlrmStep,
    EmbeddingWorker,
    LookupStep,
    ReadRows,
    dense_optimizer,
    look_up_one_by_one,
)
from paceline.bench.workers.embedding.workloads import DlrmWorkload, LookupWorkload

_FEATURE_NAMES = [f"f{number}" for number in range(SPARSE_FEATURES)]
_INIT_BOUND = 0.05  # Rows start uniform within this of zero.


class TorchEmbeddingWorker(EmbeddingWorker):
    """A sparse `nn.Embedding` or `nn.EmbeddingBag`, in one process."""

    def __init__(self, threads: int) -> None:
        super().__init__()
        torch.set_num_threads(threads)

    def make_table(self, workload: LookupWorkload) -> tuple[ReadRows, LookupStep]:
        """A table with an optimizer of `torch.optim`."""
        is_bag = workload.bag > 1
        weight = _random_weight(workload.rows, workload.dim)
        table: nn.Embedding | nn.EmbeddingBag
        if is_bag:
            table = nn.EmbeddingBag.from_pretrained(weight, freeze=False, sparse=True, mode="sum")
        else:
            table = nn.Embedding.from_pretrained(weight, freeze=False, sparse=True)
        optimizer = _sparse_optimizer(workload.optimizer, table.parameters())

        def step(ids: Tensor, _next_ids: Tensor, gradient: Tensor) -> None:
            table(ids.view(-1, workload.bag) if is_bag else ids).backward(gradient)
            optimizer.step()
            optimizer.zero_grad()

        return table.weight.__getitem__, step


class FbgemmWorker(TorchEmbeddingWorker):
    """FBGEMM's batched embedding bags, in one process."""

    def make_table(self, workload: LookupWorkload) -> tuple[ReadRows, LookupStep]:
        """A table that updates its rows in its backward pass."""
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

        spec = workload.rows, workload.dim, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
        table = fbgemm.SplitTableBatchedEmbeddingBagsCodegen([spec], **_fbgemm_options(workload.optimizer))
        table.init_embedding_weights_uniform(-_INIT_BOUND, _INIT_BOUND)
        offsets = torch.arange(0, workload.batch + 1, workload.bag)

        def step(ids: Tensor, _next_ids: Tensor, gradient: Tensor) -> None:
            table(ids, offsets).backward(gradient)

        (weight,) = table.split_embedding_weights()
        return weight.__getitem__, step


class DdpEmbeddingWorker(EmbeddingWorker):
    """A rank of DDP on Gloo, which holds all tables and sends sparse gradients."""

    def __init__(self) -> None:
        super().__init__()
        join("gloo", pinned=False)

    def make_dlrm(self, workload: DlrmWorkload) -> tuple[Dlrm, DlrmStep]:
        """A DLRM with a sparse `nn.Embedding` for each feature."""
        weights = (_random_weight(workload.rows, workload.dim) for _ in range(SPARSE_FEATURES))
        tables = nn.ModuleList(
            nn.Embedding.from_pretrained(weight, freeze=False, sparse=True) for weight in weights
        )
        model = Dlrm(workload, tables, look_up_one_by_one)
        ddp = DistributedDataParallel(model, gradient_as_bucket_view=True, init_sync=False)
        optimizers = [dense_optimizer(model.head), _sparse_optimizer(workload.optimizer, tables.parameters())]
        return model, lambda batch: plain_step(optimizers, ddp(*batch))


class TorchRecWorker(DdpEmbeddingWorker):
    """A rank of TorchRec on Gloo."""

    def make_dlrm(self, workload: DlrmWorkload) -> tuple[Dlrm, DlrmStep]:
        """A DLRM that is sharded by table. Each rank's tables are fused into one FBGEMM call."""
        from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
        from torchrec.distributed import DistributedModelParallel, sharding_plan
        from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
        from torchrec.distributed.types import ShardingPlan

        configs = [
            EmbeddingBagConfig(
                name=name,
                feature_names=[name],
                num_embeddings=workload.rows,
                embedding_dim=workload.dim,
                weight_init_min=-_INIT_BOUND,
                weight_init_max=_INIT_BOUND,
            )
            for name in _FEATURE_NAMES
        ]
        tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
        size = dist.get_world_size()
        sharder = EmbeddingBagCollectionSharder(fused_params=_fbgemm_options(workload.optimizer))
        placements = {
            name: sharding_plan.table_wise(number * size // SPARSE_FEATURES, compute_kernel="fused")
            for number, name in enumerate(_FEATURE_NAMES)
        }
        plan = sharding_plan.construct_module_sharding_plan(tables, placements, sharder, size, size, "cpu")
        model = Dlrm(workload, tables, lambda sharded, ids: [sharded(ids).values()])
        parallel = DistributedModelParallel(model, plan=ShardingPlan({"tables": plan}), sharders=[sharder])
        optimizers = [dense_optimizer(model.head)]
        return model, lambda batch: plain_step(optimizers, parallel(*batch))

    def format_ids(self, ids: Tensor) -> Any:
        """A `KeyedJaggedTensor` of bags of one id."""
        from torchrec import KeyedJaggedTensor

        lengths = torch.ones(ids.numel(), dtype=torch.int32)
        return KeyedJaggedTensor.from_lengths_sync(_FEATURE_NAMES, ids.flatten(), lengths)


def _random_weight(rows: int, dim: int) -> Tensor:
    return torch.empty(rows, dim).uniform_(-_INIT_BOUND, _INIT_BOUND)


def _sparse_optimizer(name: str, weights: Iterable[Tensor]) -> torch.optim.Optimizer:
    torch.sparse.check_sparse_tensor_invariants.disable()
    if name == "sgd":
        return torch.optim.SGD(weights, LR)
    return torch.optim.Adagrad(weights, LR, eps=EPSILON)


def _fbgemm_options(optimizer: str) -> dict[str, Any]:
    """FBGEMM's fastest settings for an optimizer: it checks no ids' bounds, and rounds plainly."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    return {
        "optimizer": fbgemm.OptimType[f"EXACT_{optimizer.upper()}"],
        "learning_rate": LR,
        "eps": EPSILON,
        "stochastic_rounding": False,
        "bounds_check_mode": fbgemm.BoundsCheckMode.NONE,
    }
