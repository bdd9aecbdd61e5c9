"""What a training step consists of, for the benchmark models that train on random batches."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn
from torch.optim import Optimizer

from paceline.bench.models import networks

Batch = tuple[Tensor, ...]


def _cross_entropy(model: Callable[..., Tensor], batch: Batch) -> Tensor:
    *inputs, labels = batch
    return F.cross_entropy(model(*inputs).flatten(0, -2), labels.flatten())


def _next_token_loss(model: Callable[..., Any], batch: Batch) -> Tensor:
    ids, _ = batch  # Hugging Face's models shift the labels themselves.
    return model(input_ids=ids, labels=ids).loss


def _loss_of_output(criterion: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """The loss that compares the model's output with the last tensor of a batch."""

    def loss(model: Callable[..., Tensor], batch: Batch) -> Tensor:
        *inputs, targets = batch
        return criterion(model(*inputs), targets)

    return loss


def _loss_from_model(*keywords: str) -> Callable[..., Tensor]:
    """The loss that a Hugging Face model computes, given a batch's tensors under these keywords."""
    return lambda model, batch: model(**dict(zip(keywords, batch, strict=True))).loss


def _concatenate(batches: Sequence[Batch]) -> Batch:
    return tuple(map(torch.cat, zip(*batches, strict=True)))


@dataclass
class Workload:
    """A model with its random batches and its loss.

    `batch(generator)` draws one worker's batch, and `join` makes one batch of several.
    `loss` takes the model as an argument so that it can be given a DDP or compiled wrapper.
    """

    model: nn.Module
    batch: Callable[[Generator], Batch]
    loss: Callable[..., Tensor] = _cross_entropy
    join: Callable[[Sequence[Batch]], Batch] = _concatenate

    def shares(self, step: int, ranks: Iterable[int], workers: int) -> Batch:
        """These ranks' shares of a step's joint batch, as one batch. Every process draws the same."""
        return self.join([self.batch(Generator().manual_seed(step * workers + rank)) for rank in ranks])

    def optimizers(self, *, fused: bool = False) -> list[Optimizer]:
        """Adam and, for the parameters whose gradients are sparse, SparseAdam."""
        sparse = [module.weight for module in self.model.modules() if getattr(module, "sparse", False)]
        dense = [p for p in self.model.parameters() if not any(p is table for table in sparse)]
        adam = torch.optim.Adam(dense, fused=fused or None)
        return [adam, torch.optim.SparseAdam(sparse)] if sparse else [adam]  # type: ignore[arg-type]


def plain_step(optimizers: Iterable[Optimizer], loss: Tensor) -> None:
    """The backward pass and the update in plain PyTorch, as peers do where Paceline calls `executor.step`."""
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def _classifier(model: nn.Module, size: int, *shape: int) -> Workload:
    def batch(generator: Generator) -> Batch:
        inputs = torch.randn(size, *shape, generator=generator)
        return inputs, torch.randint(10, (size,), generator=generator)

    return Workload(model, batch)


def _tokens(vocabulary: int, size: int, length: int) -> Callable[[Generator], Batch]:
    def batch(generator: Generator) -> Batch:
        ids = torch.randint(vocabulary, (size, length + 1), generator=generator)
        return ids[:, :-1].contiguous(), ids[:, 1:].contiguous()

    return batch


def _bert() -> Workload:
    from transformers import BertConfig, BertForSequenceClassification

    def batch(generator: Generator) -> Batch:
        ids = torch.randint(1, 8192, (8, 128), generator=generator)
        mask = torch.arange(128) < torch.randint(64, 129, (len(ids), 1), generator=generator)
        return ids * mask, mask.long(), torch.randint(2, (len(ids),), generator=generator)

    config = BertConfig(
        vocab_size=8192, hidden_size=256, num_hidden_layers=4, num_attention_heads=4, intermediate_size=1024
    )
    return Workload(
        BertForSequenceClassification(config),
        batch,
        _loss_from_model("input_ids", "attention_mask", "labels"),
    )


def _gpt2() -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=8192, n_positions=128, n_embd=256, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0
    )
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # The default, which Transformers warns of when it is left unset.
    return Workload(model, _tokens(8192, 4, 128), _next_token_loss)


def _llama() -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=8000,
        hidden_size=320,
        intermediate_size=864,
        num_hidden_layers=4,
        num_attention_heads=5,
        use_cache=False,
    )
    return Workload(LlamaForCausalLM(config), _tokens(8000, 5, 96), _next_token_loss)


def _mobilenet() -> Workload:
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    workload = _classifier(
        MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=10)), 8, 3, 224, 224
    )
    workload.loss = _loss_from_model("pixel_values", "labels")
    return workload


def _unet() -> Workload:
    def batch(generator: Generator) -> Batch:
        images = torch.randn(2, 3, 256, 256, generator=generator)
        return images, torch.randint(4, (2, 256, 256), generator=generator)

    return Workload(
        networks.UNet([32, 64, 128, 256], 4),
        batch,
        _loss_of_output(F.cross_entropy),
    )


def _tiny_layers() -> Workload:
    def batch(generator: Generator) -> Batch:
        return torch.randn(2, 13, networks.TINY_WIDTH, generator=generator).unbind()

    return Workload(networks.TinyLayers(190), batch, _loss_of_output(F.mse_loss))


def _gnn() -> Workload:
    def batch(generator: Generator) -> Batch:
        node_scale, edge_scale = torch.rand(2, generator=generator).add(1).tolist()
        nodes = int(1000 * node_scale)
        edges = int(6000 * edge_scale)
        return (
            torch.randn(nodes, 64, generator=generator),
            torch.randint(nodes, (2, edges), generator=generator),
            torch.randint(10, (nodes,), generator=generator),
        )

    def join(graphs: Sequence[Batch]) -> Batch:
        nodes, edges, labels = zip(*graphs, strict=True)
        starts = accumulate(map(len, nodes[:-1]), initial=0)
        renumbered = [each + start for each, start in zip(edges, starts, strict=True)]
        return torch.cat(nodes), torch.cat(renumbered, dim=1), torch.cat(labels)

    return Workload(networks.GraphNetwork(64, 128, 3, 10), batch, join=join)


def _recommender() -> Workload:
    def batch(generator: Generator) -> Batch:
        size = 1024
        return (
            torch.randn(size, 13, generator=generator),
            torch.randint(50_000, (size, 8, 4), generator=generator),
            torch.randint(2, (size,), generator=generator).float(),
        )

    return Workload(
        networks.Recommender(13, 8, 50_000, 64),
        batch,
        _loss_of_output(F.binary_cross_entropy_with_logits),
    )


SYNTHETIC: dict[str, Callable[[], Workload]] = {
    "small-mlp": lambda: _classifier(networks.mlp(64, 256, 256, 256, 10), 64, 64),
    "wide-mlp": lambda: _classifier(networks.mlp(1024, 2048, 2048, 2048, 10), 64, 1024),
    "gpt": lambda: Workload(networks.GPT(4096, 128, 256, 4, 4), _tokens(4096, 4, 128)),
    "resnet": lambda: _classifier(networks.resnet([64, 128, 256, 512], 10), 16, 3, 32, 32),
    "bert": _bert,
    "gpt2": _gpt2,
    "vit": lambda: _classifier(networks.ViT(32, 4, 192, 3, 6, 10), 16, 3, 32, 32),
    "resnext": lambda: _classifier(networks.resnet([256, 512, 1024], 10, groups=32), 8, 3, 32, 32),
    "lstm": lambda: Workload(networks.RecurrentLanguageModel(10_000, 256, 2), _tokens(10_000, 20, 35)),
    "gnn": _gnn,
    "recommender": _recommender,
    "llama": _llama,
    "convnet": lambda: _classifier(networks.convnet(32, [64, 128, 256, 256], 10), 20, 3, 32, 32),
    "resnet18": lambda: _classifier(networks.resnet18(1000), 16, 3, 224, 224),
    "mobilenet": _mobilenet,
    "unet": _unet,
    "tiny-layers": _tiny_layers,
    "tiny": lambda: _classifier(networks.mlp(8, 16, 10), 64, 8),
}
