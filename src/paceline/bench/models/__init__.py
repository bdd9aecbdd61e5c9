"""The models that `paceline bench train` times, each with its optimizers, its random batches and its loss."""

from paceline.bench.models.workloads import MODELS, Workload, step_plainly

__all__ = ["MODELS", "Workload", "step_plainly"]
