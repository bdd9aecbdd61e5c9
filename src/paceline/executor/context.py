"""What an executor keeps for as long as it is open."""

from contextlib import ExitStack, closing

from torch import Tensor

from paceline import job
from paceline.executor.config import ExecutorConfig
from paceline.executor.consistency import SUMMARY_LENGTH
from paceline.executor.data import batch_context
from paceline.executor.draws.interception import intercepting_draws
from paceline.executor.embeddings import EmbeddingTables
from paceline.executor.grads.amp import LossScaler
from paceline.executor.layers import patches
from paceline.executor.loss.recording.kernels import KERNELS
from paceline.executor.loss.weighting import LossNormalizer
from paceline.executor.replicas.checker import ReplicaChecker
from paceline.executor.watched_steps.coordinator import WATCHING
from paceline.graph.trace import Timeline
from paceline.kernels.fast import routes
from paceline.kernels.fast.adaptive import AdaptiveKernels
from paceline.kernels.fast.allocator import tuned_allocator
from paceline.tables.modules import tables_in


class ExecutorContext:
    """The groups, embedding tables and counters that a strategy and its steps share. All ranks make it.

    Attributes:
        world: All ranks of the job.
        group: The ranks that step together: `world`, or only this rank under an asynchronous strategy.
        gpu: The GPU that the parameters are on, or None.
        lr_factor: What a server multiplies learning rates by. It is less than 1 if ranks push by themselves,
            so that a batch moves the parameters about as far as in one process.
        trained: The parameters that have ever needed a gradient. They keep their slots when they are frozen,
            so that a program that freezes two networks in turn does not rebuild its step each time.
        stack: Closes when the executor does.
    """

    def __init__(self, config: ExecutorConfig, is_async: bool, stack: ExitStack) -> None:
        self.config = config
        self.stack = stack
        self.gpu = config.find_gpu()
        self.world = job.group()
        self.group = stack.enter_context(closing(job.group_of_one())) if is_async else self.world
        self.lr_factor = 1.0 if config.sums_losses else self.group.size / self.world.size
        self.tables = EmbeddingTables(tables_in(config.model), self.world, self.group)
        stack.enter_context(self.tables.managed(self.lr_factor))
        self.normalizer = LossNormalizer(self.group, config.sums_losses, SUMMARY_LENGTH)
        scaler = config.enabled_scaler
        self.scaler = LossScaler(scaler, config.optimizers, self.gpu) if scaler else None
        self.trained: set[Tensor] = set()
        self.replicas = ReplicaChecker(config, self.group, stack)
        self.timeline = Timeline()

    def install_patches(self, fast_kernels: bool, stack: ExitStack) -> AdaptiveKernels:
        """Put our functions in the place of PyTorch's, in the whole process, until `stack` closes."""
        kernels = AdaptiveKernels({})
        if fast_kernels and not self.gpu:
            stack.enter_context(tuned_allocator())
            kernels = stack.enter_context(closing(AdaptiveKernels(routes.chosen())))
        if self.world.size > 1:
            stack.enter_context(intercepting_draws(self.gpu is not None and self.gpu.type == "cuda"))
        if self.config.exact:
            stack.enter_context(batch_context.with_exact_executor())
            stack.enter_context(WATCHING.in_use())
            KERNELS.wrap_defaults(self.gpu.type if self.gpu else "cpu")
        patches.install(self.config, self.group.size, stack)
        return kernels
