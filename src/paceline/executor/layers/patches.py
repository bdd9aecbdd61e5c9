"""Chooses the layers that an executor makes see the joint batch."""

from contextlib import ExitStack

from torch import nn

from paceline._torch.training.batch_norm import freeze_compiler_rules, is_batch_norm
from paceline.executor.config import ExecutorConfig
from paceline.executor.layers import batch_norm, instance_norm, max_norm, observers, whole_batch


def install(config: ExecutorConfig, ranks: int, stack: ExitStack) -> None:
    """Replace PyTorch's functions in the whole process, until `stack` closes.

    Args:
        ranks: How many step together.

    Raises:
        ValueError: The model has a layer that cannot see the joint batch.
    """
    batch_norm.allow_sync_batch_norm_on_cpus()
    if ranks == 1:
        return
    freeze_compiler_rules()
    stack.enter_context(whole_batch.enabled())
    stack.enter_context(max_norm.joint_lookups(config.model))
    stack.enter_context(batch_norm.functional_replaced())
    stack.enter_context(instance_norm.functional_replaced())
    if config.batch_norm == "global":
        stack.enter_context(batch_norm.joint_statistics(config.model))
    if config.batch_norm == "global" and config.exact:
        stack.enter_context(instance_norm.joint_statistics(config.model))
    if config.exact:
        stack.enter_context(observers.joint_ranges(config.model))


def keeps_local_buffers(config: ExecutorConfig, module: nn.Module) -> bool:
    """Whether the executor's options let this module's own buffers stand for one rank's share."""
    if not config.exact:
        return True
    return config.batch_norm == "local" and (is_batch_norm(module) or hasattr(module, "running_mean"))
