"""From a batch's distinct rows to a table's output, and from the output's gradient back to them."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from paceline import gpu
from paceline.errors import PacelineError
from paceline.kernels.embedding.row_moves import sum_rows, take_rows
from paceline.tables import contents
from paceline.tables.gradients import Gradient
from paceline.tables.inputs import Inputs
from paceline.tables.lookup import Reading
from paceline.tables.routing import Route
from paceline.tables.table import Table
from paceline.values.memory import is_plain, new_tensor, plain
from paceline.values.ragged import Ragged

with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)  # Stands for the rows in autograd's graph.


_passes: list[tuple[Sequence[Table], bool]] = []


@contextlib.contextmanager
def only(tables: Sequence[Table], matters: bool) -> Iterator[None]:
    """Around an executor's backward pass, which gives these tables a gradient if it `matters`."""
    _passes.append((tables, matters))
    try:
        yield
    finally:
        _passes.pop()


collect_grads = only


def _is_heard(table: Table) -> bool:
    tables, matters = _passes[-1] if _passes else ((table,), True)
    if table not in tables and not table.managers:
        raise PacelineError(
            f"The loss depends on table {table.key[0]!r}, which was not in the model that the executor was "
            "given. Make it a submodule, or freeze it with requires_grad_(False)."
        )
    return matters and table in tables


def spread(table: Table, reading: Reading, inputs: Inputs, learns: bool, grows: bool) -> Any:
    """If the table `learns`, a backward pass gives it a gradient: for ids with no row only if it `grows`."""
    output = _Spread.apply(_ANCHOR if learns else None, inputs.scales, (table, reading, inputs, grows))
    return Ragged(output, list(inputs.levels)) if inputs.levels else output


class _Spread(Function):
    @staticmethod
    def forward(context: Any, _anchor: Tensor | None, scales: Tensor | None, lookup: Any) -> Tensor:
        table, reading, inputs, grows = lookup
        route, rows, count = reading.route, reading.rows, math.prod(inputs.shape)
        if scales is not None:
            scales = scales.detach().to("cpu", table.working, copy=True).contiguous()
        context.given = table, route, inputs, grows, scales, rows if context.needs_input_grad[1] else None
        if inputs.bags is not None:
            rows = sum_rows(rows.to(table.working), inputs.bags, count, route.places, scales).to(table.dtype)
        elif not route.is_identity:
            distinct, rows, nbytes = (
                rows,
                new_tensor((count, table.width), rows.dtype),
                table.width * rows.itemsize,
            )
            take_rows(rows.data_ptr(), distinct.data_ptr(), nbytes, nbytes, route.places)
        rows = rows.view(*inputs.shape, table.width).detach()
        return gpu.upload(rows, inputs.device) if inputs.device.type == "cuda" else rows.to(inputs.device)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor | None, None]:
        table, route, inputs, grows, scales, rows = context.given
        is_simple = grows and inputs.bags is None and not route.is_merged and gradient.dtype is table.working
        if is_simple and not table.gradients and is_plain(gradient):
            if _is_heard(table):
                table.gradients.borrow(route, gradient)
            return None, None, None
        gradient = gradient.to(table.working).reshape(-1, table.width)
        if not is_plain(gradient[:1]):  # That of `cat` or `stack` has only gaps between its rows.
            gradient = plain(gradient)
        if context.needs_input_grad[0] and _is_heard(table):
            route = route if route.is_merged else Route.of(route.ids, table.servers)
            summed = sum_rows(gradient, route.places, len(route.ids), inputs.bags, scales)
            counts = grows and table.growth.min_count > 1 and table.admits_late
            if not grows:
                held = contents.have_rows(table, route)
                route, summed = Route.of(route.ids[held], table.servers), summed[held]
            table.gradients.add(Gradient(route, summed, route.counts() if counts else None))
        if rows is None:
            return None, None, None
        products = (gradient[inputs.bags] * rows[context.given[1].places]).sum(1)
        return None, products.to(inputs.scales.device, inputs.scales.dtype), None
