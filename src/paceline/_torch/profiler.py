"""Whether PyTorch's profiler is running. Asking is far cheaper than an idle `record_function`."""

import torch

from paceline._torch.probe import PrivateApi

PROFILER_STATE = PrivateApi(
    "Skipping profiler ranges while no profiler runs", "torch.autograd.profiler:_is_profiler_enabled"
)


def may_be_running() -> bool:
    """False only if no profiler is running."""
    return not PROFILER_STATE.is_available or torch.autograd.profiler._is_profiler_enabled
