"""The models by name. The names load no PyTorch, so that `--help` can list them quickly."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paceline.bench.models.pretrained import TextWorkload
    from paceline.bench.models.workloads import Workload

DEFAULT_MODELS = ("small-mlp", "wide-mlp", "gpt", "resnet")
PRETRAINED_MODELS = ("distilbert", "distilgpt2", "smollm2", "smollm2-fp32", "smollm2-lora", "t5")
ALL_MODELS = (
    *DEFAULT_MODELS,
    *("bert", "gpt2", "vit", "resnext", "lstm", "gnn", "recommender"),
    *("llama", "convnet", "resnet18", "mobilenet", "unet", "tiny-layers"),
    *PRETRAINED_MODELS,
)


def load(name: str) -> "Workload | TextWorkload":
    """Make the workload of this name. A pretrained model is downloaded at its first use."""
    from paceline.bench.models.pretrained import PRETRAINED
    from paceline.bench.models.workloads import SYNTHETIC

    make = PRETRAINED.get(name) or SYNTHETIC[name]
    return make()
