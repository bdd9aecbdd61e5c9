"""What an executor keeps for as long as it is open, however its parameters are laid out."""

from collections.abc import Sequence
from contextlib import ExitStack, closing

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from paceline import job
from paceline.executor.config import Options
from paceline.executor.consistency import NOTES
from paceline.executor.embeddings import Tables
from paceline.executor.grads.amp import Scaling
from paceline.executor.loss.term_values import remembering, remembering_on_gpus
from paceline.executor.loss.weighting import LossNormalizer
from paceline.executor.strategies.server.strategy import Serving
from paceline.executor.sync_batch_norm import joint_statistics
from paceline.graph.trace import Timeline
from paceline.kernels.fast import routes
from paceline.kernels.fast.adaptive import AdaptiveKernels
from paceline.kernels.fast.allocator import tuned_allocator
from paceline.tables.modules import tables_in


class Arrangement:
    """`group` steps together, and `compression` is that of its collectives. `stack` undoes it all.

    Buckets overlap the backward pass if `wire` is not `group`. With `is_free` each rank steps by itself.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        options: Options,
        gpu: torch.device | None,
        scaler: GradScaler | None,
        stack: ExitStack,
    ) -> None:
        self.model, self.optimizers, self.options, self.gpu = model, optimizers, options, gpu
        self.group = self.wire = everyone = job.group()
        self.is_sum = options.gradient_scale == "sum"
        self.is_free = not options.synchronous and everyone.size > 1
        self.compression = options.compressed()
        self.serving: Serving | None = None
        if self.is_free:
            self.group = self.wire = stack.enter_context(closing(job.group_of_one()))
            rate = 1 if self.is_sum else 1 / everyone.size
            self.serving = Serving(everyone, True, rate, options.staleness, options.compression)
        elif (
            options.strategy == "parameter_server"
        ):  # To clip, the ranks sum by themselves, and compress that.
            self.serving = Serving(
                everyone, False, 1, None, None if options.max_grad_norm else options.compression
            )
        elif everyone.size > 1 and not everyone.shares_memory and not gpu:
            self.wire = stack.enter_context(closing(job.another_group()))
        if self.serving and self.serving.compression:
            self.compression = None
        self.tables = Tables(tables_in(model), everyone, self.group, self.serving.rate if self.serving else 1)
        stack.callback(self.tables.close)
        self.scales, self.timeline = LossNormalizer(self.group, self.is_sum, NOTES), Timeline()
        self.scaling = scaler and Scaling(scaler, optimizers, gpu or torch.device("cpu"))
        self.trained: set[Tensor] = set()
        self.kernels = AdaptiveKernels({})

    def has_local_batch_norm(self) -> bool:
        layers = (isinstance(module, nn.modules.batchnorm._BatchNorm) for module in self.model.modules())
        return self.options.batch_norm == "local" and any(layers)

    def stand_in(self, kernels: bool, stack: ExitStack) -> None:
        """Put our functions in the place of PyTorch's, in the whole process."""
        if kernels and not self.gpu:
            stack.enter_context(tuned_allocator())
            self.kernels = stack.enter_context(closing(AdaptiveKernels(routes.chosen())))
        if job.world_size() > 1:
            stack.enter_context(
                remembering_on_gpus() if self.gpu and self.gpu.type == "cuda" else remembering()
            )
        if self.group.size > 1 and self.options.batch_norm == "global":
            stack.enter_context(joint_statistics(self.model))
