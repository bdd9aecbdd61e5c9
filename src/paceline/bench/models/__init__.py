"""The models that `paceline bench train` times, each with its optimizers, its random batches and its loss."""

from paceline.bench.models.workloads import MODELS, Workload

__all__ = ["MODELS", "Workload"]
