"""The models that `paceline bench train` times, each with its optimizers, its batches and its loss."""

from paceline.bench.models.pretrained import PRETRAINED, TextWorkload
from paceline.bench.models.workloads import MODELS, Workload, step_plainly

__all__ = ["MODELS", "PRETRAINED", "TextWorkload", "Workload", "load", "step_plainly"]


def load(name: str) -> Workload | TextWorkload:
    return PRETRAINED[name]() if name in PRETRAINED else MODELS[name]()
