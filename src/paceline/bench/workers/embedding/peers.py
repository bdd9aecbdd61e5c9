"""One rank of a peer in `paceline bench embedding`: "torch.nn", "FBGEMM", "DDP" or "TorchRec"."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from paceline.bench.harness.process_group import join
from paceline.bench.models import step_plainly
from paceline.bench.workers.embedding.base import (
    EPSILON,
    FEATURES,
    RATE,
    Clicks,
    LookUp,
    Recommender,
    Worker,
    dense_optimizer,
    one_by_one,
)

_NAMES = [f"f{number}" for number in range(FEATURES)]
_SCALE = 0.05


class Player(Worker):
    def __init__(self, kind: str, threads: int | None) -> None:
        super().__init__()
        self._kind = kind
        if threads:
            torch.set_num_threads(threads)
        else:
            join("gloo", pinned=False)

    def prepare_look_up(self, case: LookUp) -> tuple[Callable[..., Tensor], Callable[..., None]]:
        return _fbgemm(case) if self._kind == "FBGEMM" else _torch(case)

    def prepare_clicks(self, case: Clicks) -> tuple[Recommender, Callable[[tuple], object]]:
        model, wrapped, optimizers = _torchrec(case) if self._kind == "TorchRec" else _ddp(case)
        return model, lambda batch: step_plainly(optimizers, wrapped(*batch))

    def arrange(self, ids: Tensor) -> Any:
        if self._kind != "TorchRec":
            return super().arrange(ids)
        from torchrec import KeyedJaggedTensor

        lengths = torch.ones(ids.numel(), dtype=torch.int32)
        return KeyedJaggedTensor.from_lengths_sync(_NAMES, ids.flatten(), lengths)


def _weight(rows: int, dim: int) -> Tensor:
    return torch.empty(rows, dim).uniform_(-_SCALE, _SCALE)


def _sparse_optimizer(name: str, weights: Iterable[Tensor]) -> torch.optim.Optimizer:
    torch.sparse.check_sparse_tensor_invariants.disable()
    return (
        torch.optim.SGD(weights, RATE) if name == "sgd" else torch.optim.Adagrad(weights, RATE, eps=EPSILON)
    )


def _torch(case: LookUp) -> tuple[Callable[..., Tensor], Callable[..., None]]:
    options: dict[str, Any] = {"freeze": False, "sparse": True} | ({"mode": "sum"} if case.bag > 1 else {})
    kind: Any = nn.EmbeddingBag if case.bag > 1 else nn.Embedding
    table = kind.from_pretrained(_weight(case.rows, case.dim), **options)
    optimizer = _sparse_optimizer(case.optimizer, table.parameters())

    def train(ids: Tensor, _next: Tensor, gradient: Tensor) -> None:
        table(ids.view(-1, case.bag) if case.bag > 1 else ids).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    return table.weight.__getitem__, train


def _fused(optimizer: str) -> dict[str, Any]:
    """FBGEMM's settings. It updates rows in its backward pass, and is spared the check of ids' bounds."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    return {
        "optimizer": fbgemm.OptimType[f"EXACT_{optimizer.upper()}"],
        "learning_rate": RATE,
        "eps": EPSILON,
        "stochastic_rounding": False,
        "bounds_check_mode": fbgemm.BoundsCheckMode.NONE,
    }


def _fbgemm(case: LookUp) -> tuple[Callable[..., Tensor], Callable[..., None]]:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    form = case.rows, case.dim, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    table = fbgemm.SplitTableBatchedEmbeddingBagsCodegen([form], **_fused(case.optimizer))
    table.init_embedding_weights_uniform(-_SCALE, _SCALE)
    offsets = torch.arange(0, case.batch + 1, case.bag)

    def train(ids: Tensor, _next: Tensor, gradient: Tensor) -> None:
        table(ids, offsets).backward(gradient)

    return table.split_embedding_weights()[0].__getitem__, train


def _ddp(case: Clicks) -> tuple[Recommender, nn.Module, list[torch.optim.Optimizer]]:
    tables = nn.ModuleList(
        nn.Embedding.from_pretrained(_weight(case.rows, case.dim), freeze=False, sparse=True) for _ in _NAMES
    )
    model = Recommender(case, tables, one_by_one)
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True, init_sync=False)
    return (
        model,
        wrapped,
        [dense_optimizer(model.head), _sparse_optimizer(case.optimizer, tables.parameters())],
    )


def _torchrec(case: Clicks) -> tuple[Recommender, nn.Module, list[torch.optim.Optimizer]]:
    """Whole tables are dealt out to the ranks, and each rank's are fused into one FBGEMM call."""
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan

    form = {"num_embeddings": case.rows, "embedding_dim": case.dim}
    scale = {"weight_init_min": -_SCALE, "weight_init_max": _SCALE}
    configs = [EmbeddingBagConfig(name=name, feature_names=[name], **form, **scale) for name in _NAMES]
    tables, size = EmbeddingBagCollection(configs, device=torch.device("meta")), dist.get_world_size()
    sharder = EmbeddingBagCollectionSharder(fused_params=_fused(case.optimizer))
    homes = {
        name: sharding_plan.table_wise(number * size // FEATURES, compute_kernel="fused")
        for number, name in enumerate(_NAMES)
    }
    plan = sharding_plan.construct_module_sharding_plan(tables, homes, sharder, size, size, "cpu")
    model = Recommender(case, tables, lambda sharded, ids: [sharded(ids).values()])
    wrapped = DistributedModelParallel(model, plan=ShardingPlan({"tables": plan}), sharders=[sharder])
    return model, wrapped, [dense_optimizer(model.head)]
