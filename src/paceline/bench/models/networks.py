"""Networks written as their users write them. None is shaped to suit Paceline's kernels."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TINY_WIDTH = 47  # Of `TinyLayers`.


def mlp(*widths: int) -> nn.Sequential:
    """A perceptron whose layers have these widths, from input to output, with ReLU between them."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class TinyLayers(nn.Module):
    """Many small linear layers. They are residual, so at any depth values neither vanish nor explode."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(TINY_WIDTH, TINY_WIDTH) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        """Map rows of `TINY_WIDTH` features to rows of as many."""
        for layer in self.layers:
            x = x.add(layer(x).tanh(), alpha=1 / len(self.layers))
        return x


class TransformerBlock(nn.Module):
    """Self-attention and an MLP, each after a layer norm and with a residual connection."""

    def __init__(self, width: int, heads: int, *, causal: bool) -> None:
        super().__init__()
        self.heads = heads
        self.causal = causal
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        """Transform sequences of shape (batch, length, width)."""
        batch, length, width = x.shape
        parts = self.qkv(self.norm1(x)).split(width, dim=2)
        q, k, v = (part.view(batch, length, self.heads, -1).transpose(1, 2) for part in parts)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        x = x + self.project(y.transpose(1, 2).contiguous().view(batch, length, width))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    """A causal transformer with learned positions."""

    def __init__(self, vocabulary: int, length: int, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(TransformerBlock(width, heads, causal=True) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        """The logits of each next token."""
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        return self.head(self.norm(self.blocks(x)))


class ViT(nn.Module):
    """A vision transformer, which classifies images of `size` x `size` from a class token."""

    def __init__(self, size: int, patch: int, width: int, heads: int, depth: int, classes: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, patch, stride=patch)
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, (size // patch) ** 2 + 1, width))
        self.blocks = nn.Sequential(*(TransformerBlock(width, heads, causal=False) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        """The logits of each image's class."""
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(len(x), -1, -1), x], dim=1) + self.positions
        return self.head(self.norm(self.blocks(x))[:, 0])


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    """ResNet's basic block or, with `groups`, ResNeXt's bottleneck."""

    def __init__(self, inputs: int, outputs: int, stride: int, groups: int | None) -> None:
        super().__init__()
        if groups is None:
            self.body = nn.Sequential(
                _convolution(inputs, outputs, 3, stride), nn.ReLU(), _convolution(outputs, outputs, 3)
            )
        else:
            inner = outputs // 2
            self.body = nn.Sequential(
                _convolution(inputs, inner, 1),
                nn.ReLU(),
                _convolution(inner, inner, 3, stride, groups),
                nn.ReLU(),
                _convolution(inner, outputs, 1),
            )
        same = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if same else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        """The block's feature maps."""
        return F.relu(self.body(x) + self.shortcut(x))


def resnet(widths: list[int], classes: int, groups: int | None = None) -> nn.Sequential:
    """A ResNet for small images, with one block of each width. With `groups`, a ResNeXt."""
    stages = enumerate(pairwise([64, *widths]))
    return nn.Sequential(
        _convolution(3, 64, 3),
        nn.ReLU(),
        *(Residual(inputs, outputs, 2 if stage else 1, groups) for stage, (inputs, outputs) in stages),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], classes),
    )


def resnet18(classes: int) -> nn.Sequential:
    """The standard ResNet-18."""
    layers: list[nn.Module] = [_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for inputs, outputs in pairwise([64, 64, 128, 256, 512]):
        layers.append(Residual(inputs, outputs, outputs // inputs, None))
        layers.append(Residual(outputs, outputs, 1, None))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes))


def convnet(size: int, widths: list[int], classes: int) -> nn.Sequential:
    """For each width a 3x3 convolution, batch norm, ReLU and max pooling, on images of `size` x `size`."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([3, *widths]):
        layers += [_convolution(inputs, outputs, 3), nn.ReLU(), nn.MaxPool2d(2)]
    features = widths[-1] * (size >> len(widths)) ** 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, classes))


def _two_convolutions(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        _convolution(inputs, outputs, 3), nn.ReLU(), _convolution(outputs, outputs, 3), nn.ReLU()
    )


class UNet(nn.Module):
    """Classifies each pixel. Every width after the first halves the image's sides."""

    def __init__(self, widths: list[int], classes: int) -> None:
        super().__init__()
        rising = list(pairwise(reversed(widths)))
        self.encoders = nn.ModuleList(_two_convolutions(*pair) for pair in pairwise([3, *widths]))
        self.upsamplers = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, 2) for wide, narrow in rising)
        self.decoders = nn.ModuleList(_two_convolutions(2 * narrow, narrow) for _, narrow in rising)
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        """The logits of each pixel's class."""
        skipped: list[Tensor] = []
        for encode in self.encoders:
            x = encode(F.max_pool2d(x, 2) if skipped else x)
            skipped.append(x)
        for upsample, decode, skip in zip(self.upsamplers, self.decoders, skipped[-2::-1], strict=True):
            x = decode(torch.cat([skip, upsample(x)], dim=1))
        return self.head(x)


class RecurrentLanguageModel(nn.Module):
    """An LSTM with dropout, which predicts each next token."""

    def __init__(self, vocabulary: int, width: int, depth: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.dropout = nn.Dropout(0.2)
        self.lstm = nn.LSTM(width, width, depth, dropout=0.2, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, ids: Tensor) -> Tensor:
        """The logits of each next token."""
        states, _ = self.lstm(self.dropout(self.tokens(ids)))
        return self.head(self.dropout(states))


class GraphNetwork(nn.Module):
    """Classifies nodes by rounds of messages along the edges."""

    def __init__(self, features: int, width: int, depth: int, classes: int) -> None:
        super().__init__()
        self.encode = nn.Linear(features, width)
        self.head = nn.Linear(width, classes)
        self.messages = nn.ModuleList(mlp(2 * width, width, width) for _ in range(depth))
        self.updates = nn.ModuleList(mlp(2 * width, width, width) for _ in range(depth))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(depth))

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        """The logits of each node's class. `edges` has a row of sources and a row of targets."""
        sources, targets = edges
        x = self.encode(nodes)
        for message, update, norm in zip(self.messages, self.updates, self.norms, strict=True):
            sent = message(torch.cat([x[sources], x[targets]], dim=1))
            received = torch.zeros_like(x).index_add_(0, targets, sent)
            x = norm(x + update(torch.cat([x, received], dim=1)))
        return self.head(x)


class Recommender(nn.Module):
    """DLRM: the dot products of all pairs of pooled embeddings and dense features feed an MLP."""

    def __init__(self, features: int, tables: int, rows: int, width: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, width, sparse=True) for _ in range(tables))
        self.bottom = mlp(features, 512, 256, width)
        self.top = mlp(width + tables * (tables + 1) // 2, 512, 512, 256, 1)

    def forward(self, features: Tensor, ids: Tensor) -> Tensor:
        """The logit of a click for each sample. `ids` has a bag for each sample and table."""
        dense = self.bottom(features)
        vectors = torch.stack([dense, *(table(ids[:, i]) for i, table in enumerate(self.tables))], dim=1)
        rows, columns = torch.tril_indices(vectors.shape[1], vectors.shape[1], -1)
        pairs = torch.bmm(vectors, vectors.transpose(1, 2))[:, rows, columns]
        return self.top(torch.cat([dense, pairs], dim=1)).squeeze(1)
