"""The floating-point operations of a step's matrix products, convolutions and attention, in both passes.

They are those of the textbook algorithms, with causal attention counted in full. A padded workload counts
each sample at its own length, so padding adds nothing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from paceline.bench.models.pretrained import TextWorkload, lengths
from paceline.bench.models.workloads import Workload


def counter(workload: Workload | TextWorkload, workers: int) -> Callable[[int], float]:
    """A function that gives the operations of a step's joint batch, from the step's number."""
    if isinstance(workload, TextWorkload):
        of_length = _by_length(workload)
        return lambda step: float(of_length(lengths(workload.joint_batch(step, workers))).sum())
    by_shapes: dict[tuple, int] = {}

    def of_share(step: int, rank: int) -> int:
        batch = workload.shares(step, [rank], workers)
        shapes = tuple(part.shape for part in batch)
        if shapes not in by_shapes:
            by_shapes[shapes] = _count(workload, batch)
        return by_shapes[shapes]

    return lambda step: sum(of_share(step, rank) for rank in range(workers))


def _by_length(workload: TextWorkload) -> Callable[[Any], Any]:
    """A sample's operations are a quadratic in its length, which three short samples determine."""
    longest = max(workload.samples, key=lambda sample: len(sample["input_ids"]))
    short = (2, 4, 6)
    counts = []
    for length in short:
        cut = {name: value[-length:] if isinstance(value, list) else value for name, value in longest.items()}
        counts.append(_count(workload, workload.collate([cut])))
    return np.poly1d(np.polyfit(short, counts, 2))


def _count(workload: Workload | TextWorkload, batch: Any) -> int:
    """PyTorch has no formulas for the CPU's fused attention and LSTM, so those run as separate products."""
    mode = FlopCounterMode(display=False, custom_mapping={torch.ops.aten.convolution_backward: _convolution})
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), mode:
        workload.loss(workload.model, batch).backward()
    return mode.get_total_flops()


def _convolution(
    output: torch.Size, _input: torch.Size, weight: torch.Size, *rest: Any, **_options: Any
) -> int:
    """The operations of a convolution's backward pass. PyTorch's own formula overlooks groups."""
    *_, output_mask = rest
    needs_input, needs_weight, _needs_bias = output_mask
    return 2 * output.numel() * weight[1:].numel() * (needs_input + needs_weight)
