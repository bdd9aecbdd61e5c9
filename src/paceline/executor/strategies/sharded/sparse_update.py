"""Our update of tables with sparse gradients, in place of `SparseAdam`'s and `Adagrad`'s many passes."""

from typing import Any

import torch
from torch import Tensor, optim

from paceline.executor.optimizers import is_altered
from paceline.kernels.embedding.row_moves import merge_parts
from paceline.kernels.optim.row_updates import Rows, update_rows
from paceline.kernels.optim.rules import DTYPES, describe_lazy
from paceline.values.memory import bytes_of


def update_tables(optimizer: optim.Optimizer) -> None:
    """Update what we can and take its `.grad` away. The optimizer's own step does the rest."""
    if type(optimizer) not in (optim.SparseAdam, optim.Adagrad) or is_altered(optimizer):
        return
    for group in optimizer.param_groups:
        for table in group["params"]:
            gradient = table.grad
            has_rows = gradient is not None and gradient.is_sparse and gradient.sparse_dim() == 1
            if has_rows and table.dtype in DTYPES and table.is_contiguous() and not group.get("weight_decay"):
                _update(
                    isinstance(optimizer, optim.SparseAdam), group, optimizer.state[table], table, gradient
                )


def _update(
    is_adam: bool, group: dict[str, Any], state: dict[str, Any], table: Tensor, gradient: Tensor
) -> None:
    if is_adam and not state:
        state.update(step=0, exp_avg=torch.zeros_like(table), exp_avg_sq=torch.zeros_like(table))
    states: list[Any] = [state.get(name) for name in (("exp_avg", "exp_avg_sq") if is_adam else ("sum",))]
    if not all(
        s is not None and s.is_contiguous() and (s.shape, s.dtype) == (table.shape, table.dtype)
        for s in states
    ):
        return
    part = gradient._indices()[0].contiguous().numpy(), bytes_of(gradient._values().contiguous())
    width = table.shape[1:].numel()
    ids, addresses, _sums = merge_parts([part], width, table.dtype, may_repeat=True)
    if len(ids) and not 0 <= ids.min() <= ids.max() < len(table):
        raise IndexError(f"A sparse gradient names a row outside its table of {len(table)}.")
    state["step"] += 1
    step, first = int(state["step"]), states[0].data_ptr()
    if is_adam:
        group = group | {"weight_decay": 0, "amsgrad": False, "decoupled_weight_decay": False}
    stride = width * table.itemsize
    rows = Rows(table.data_ptr(), stride, first, stride, states[-1].data_ptr() - first, width)
    update = describe_lazy("adam" if is_adam else "adagrad", group, step)
    update_rows(update, step, table.dtype, rows, ids, addresses)
    torch.autograd.graph.increment_version(table)
    table.grad = None
