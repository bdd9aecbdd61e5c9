"""The private controls of `torch.compile` that a fair benchmark of it needs.

They have no fall-back: without them a compiled candidate would be timed while it compiles. So they raise,
and the benchmark reports that candidate as unable to run.
"""

import torch
from torch import Tensor

from paceline._torch.probe import PrivateApi

COMPILER_CONTROLS = PrivateApi(
    "Timing torch.compile",
    "torch._dynamo.utils:counters",
    "torch._dynamo:config.optimize_ddp",
    "torch._dynamo:maybe_mark_dynamic",
)


def compiled_graphs() -> int:
    """The number of graphs that `torch.compile` has compiled in this process."""
    COMPILER_CONTROLS.require()
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def keep_ddp_graphs_whole() -> None:
    """Stop `torch.compile` from splitting a DDP module's graph at its buckets, in this process."""
    COMPILER_CONTROLS.require()
    torch._dynamo.config.optimize_ddp = False


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    """Have `torch.compile` treat a dimension of this input as variable from its first compilation on."""
    COMPILER_CONTROLS.require()
    torch._dynamo.maybe_mark_dynamic(tensor, dim)
