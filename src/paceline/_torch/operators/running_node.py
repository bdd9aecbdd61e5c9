"""Tells a kernel which autograd node has called it, and which parameter's gradient it is computing.

Call these only if `RUNNING_NODE.is_available`.
"""

from types import FrameType
from typing import Any

import torch
from torch import Tensor

from paceline._torch.probe import PrivateApi

RUNNING_NODE = PrivateApi(
    "Writing gradients straight into their buckets",
    "torch:_C._current_autograd_node",
    "torch:_C._will_engine_execute_node",
    "torch:_C._functions.AccumulateGrad.variable",
    "torch:_C._functions.AddmmBackward0._saved_mat2_sym_sizes",
    "torch:_C._functions.MmBackward0._saved_mat2_sym_sizes",
    "torch:_C._functions.ConvolutionBackward0",
    "torch:_C._functions.EmbeddingBackward0",
    "torch:_C._functions.TBackward0",
    "torch:autograd.graph._engine_run_backward.__code__",
    "torch:Tensor._backward_hooks",
)

# For each class of node, the index in `next_functions` of the edge that leads to its weight.
_PRODUCT_EDGES = {"AddmmBackward0": 2, "MmBackward0": 1}
_OTHER_EDGES = {"ConvolutionBackward0": 1, "EmbeddingBackward0": 0}


def accumulated_weight(inner_size: int | None) -> Tensor | None:
    """The leaf weight whose gradient the running node is computing, if only its `.grad` will get the result.

    It is None outside a backward pass, under `autograd.grad`, and if the weight has hooks.

    Args:
        inner_size: None for the gradient of a convolution or an embedding. For a matrix product, the length
            of its sums: a linear layer's node computes two products, and this tells the weight's from the
            input's. If the two cannot be told apart, the result is None.
    """
    node: Any = torch._C._current_autograd_node()
    is_product = inner_size is not None
    edge = (_PRODUCT_EDGES if is_product else _OTHER_EDGES).get(type(node).__name__)
    if edge is None or (is_product and inner_size == node._saved_mat2_sym_sizes[1]):
        return None
    accumulator, _ = node.next_functions[edge]
    if is_product and type(accumulator).__name__ == "TBackward0":  # `F.linear` transposes its weight.
        accumulator, _ = accumulator.next_functions[0]
    weight = getattr(accumulator, "variable", None)
    if weight is None or weight._backward_hooks:
        return None
    try:
        return weight if torch._C._will_engine_execute_node(accumulator) else None
    except RuntimeError:  # Under `autograd.grad`, whose caller keeps the result.
        return None


def is_in_backward() -> bool:
    """Whether a backward pass is running. It is False if that cannot be told, and may always be called."""
    return RUNNING_NODE.is_available and torch._C._current_autograd_node() is not None


def is_engine_frame(frame: FrameType) -> bool:
    """Whether a Python frame is the one that entered the autograd engine."""
    return frame.f_code is torch.autograd.graph._engine_run_backward.__code__
