"""Applies sparse gradients with our update rules, in place of `SparseAdam`'s and `Adagrad`'s many passes."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline._torch.tensors import sparse_parts
from paceline.executor.optimizers import why_unsupported
from paceline.kernels.dtypes import working_dtype
from paceline.kernels.embedding.row_moves import merge_parts
from paceline.kernels.optim.base import ParamGroup, UpdateRule
from paceline.kernels.optim.registry import find_rule
from paceline.kernels.optim.row_updates import Rows, update_rows
from paceline.values.memory import bytes_of


def update_sparse_parameters(optimizer: Optimizer) -> None:
    """Update the parameters that we can, and clear their `.grad`. The optimizer's own step does the rest."""
    rule = find_rule(optimizer)
    if rule is None or not rule.replaces_sparse_step or why_unsupported(optimizer, allow_sparse_only=True):
        return
    for group in filter(rule.skips_absent_rows, optimizer.param_groups):
        for parameter in group["params"]:
            gradient = parameter.grad
            has_rows = gradient is not None and gradient.is_sparse and gradient.sparse_dim() == 1
            if has_rows and parameter.dtype is working_dtype(parameter.dtype) and parameter.is_contiguous():
                _update(rule, group, optimizer.state[parameter], parameter, gradient)


def _update(
    rule: UpdateRule, group: ParamGroup, state: dict[str, Any], parameter: Tensor, gradient: Tensor
) -> None:
    names = rule.dense_update(group).stored_names
    if not state:
        initial = [torch.full_like(parameter, rule.initial_state(group)) for _ in names]
        state.update(rule.optimizer_state(group, 0, initial))
    buffers: list[Any] = [state.get(name) for name in filter(None, names)]
    if not all(_is_like(buffer, parameter) for buffer in buffers):
        return
    indices, values = sparse_parts(gradient)
    part = indices[0].contiguous().numpy(), bytes_of(values.contiguous())
    width = parameter.shape[1:].numel()
    ids, addresses, _sums = merge_parts([part], width, parameter.dtype, may_repeat=True)
    if len(ids) and not 0 <= ids.min() <= ids.max() < len(parameter):
        raise IndexError(f"A sparse gradient names a row outside its table of {len(parameter)}.")
    state["step"] += 1
    step = int(state["step"])
    row_bytes = width * parameter.itemsize
    rows = Rows(
        values=parameter.data_ptr(),
        stride=row_bytes,
        state=buffers[0].data_ptr(),
        state_stride=row_bytes,
        buffer_stride=buffers[-1].data_ptr() - buffers[0].data_ptr(),  # Such rules have one buffer or two.
        width=width,
    )
    update_rows(rule.sparse_update(group, step), step, parameter.dtype, rows, ids, addresses)
    torch.autograd.graph.increment_version(parameter)
    parameter.grad = None


def _is_like(buffer: Tensor | None, parameter: Tensor) -> bool:
    if buffer is None or not buffer.is_contiguous():
        return False
    return buffer.shape == parameter.shape and buffer.dtype == parameter.dtype
