"""Makes a table's output from a batch's distinct rows, and their gradient from the output's."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from paceline import gpu
from paceline.errors import PacelineError
from paceline.kernels.embedding.row_moves import sum_rows, take_rows
from paceline.tables import contents
from paceline.tables.gradients import RowGradient, can_borrow
from paceline.tables.inputs import LookupInput
from paceline.tables.lookup import Lookup
from paceline.tables.routing import RoutedIds
from paceline.tables.table import Table
from paceline.values.memory import is_plain, new_tensor, plain
from paceline.values.ragged import Ragged

with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)  # Stands for the rows in autograd's graph.

# The arguments of the open `collect_grads` blocks.
_collecting: list[tuple[Sequence[Table], bool]] = []


@contextlib.contextmanager
def collect_grads(tables: Sequence[Table], contributes: bool) -> Iterator[None]:
    """Around an executor's backward pass: only these tables take gradients, and only if it `contributes`."""
    _collecting.append((tables, contributes))
    try:
        yield
    finally:
        _collecting.pop()


def make_output(table: Table, lookup: Lookup, given: LookupInput, learns: bool, grows: bool) -> Any:
    """A module's output, as a tensor or a `Ragged`.

    Args:
        learns: Whether a backward pass gives the table a gradient.
        grows: Whether that includes the ids that have no row.
    """
    call = _Call(table, lookup.route, given, grows)
    output = _Embed.apply(_ANCHOR if learns else None, given.scales, lookup, call)
    if given.tracked is not None:
        given.tracked.track_output(output)
    return Ragged(output, list(given.levels)) if given.levels else output


@dataclass(slots=True)
class _Call:
    """What the backward pass needs to know of a module's call."""

    table: Table
    route: RoutedIds
    given: LookupInput
    grows: bool
    scales: Tensor | None = None  # A copy of the given ones, on the CPU.
    rows: Tensor | None = None  # Kept only for the gradient of the scales.


class _Embed(Function):
    """Gathers or pools the rows that were looked up. Their gradient goes to the table, not to autograd."""

    @staticmethod
    def forward(
        ctx: Any, _anchor: Tensor | None, scales: Tensor | None, lookup: Lookup, call: _Call
    ) -> Tensor:
        """The output's values, on the device of the ids."""
        table = call.table
        given = call.given
        rows = lookup.rows
        ctx.call = call
        if scales is not None:
            call.scales = scales.detach().to("cpu", table.working_dtype, copy=True).contiguous()
            call.rows = rows if ctx.needs_input_grad[1] else None
        count = math.prod(given.shape)
        if given.bags is not None:
            pooled = sum_rows(
                rows.to(table.working_dtype), given.bags, count, call.route.inverse, call.scales
            )
            output = pooled.to(table.dtype)
        elif call.route.is_identity:
            output = rows
        else:
            output = new_tensor((count, table.width), rows.dtype)
            take_rows(
                output.data_ptr(), rows.data_ptr(), table.row_bytes, table.row_bytes, call.route.inverse
            )
        output = output.view(*given.shape, table.width).detach()
        return gpu.upload(output, given.device) if given.device.type == "cuda" else output.to(given.device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, None, None]:
        """Give the table its gradient, and return that of the scales."""
        call: _Call = ctx.call
        table = call.table
        if type(gradient) is not Tensor:
            gradient = gradient.as_subclass(Tensor)
        if _is_usable_as_it_is(call, gradient):
            if _takes_gradient(call):
                table.gradients.borrow(call.route, gradient)
            return None, None, None, None
        gradient = gradient.to(table.working_dtype).reshape(-1, table.width)
        if not is_plain(gradient[:1]):  # That of `cat` or `stack` has only gaps between its rows.
            gradient = plain(gradient)
        if ctx.needs_input_grad[0] and _takes_gradient(call):
            table.gradients.add(_row_gradient(call, gradient))
        scales = call.given.scales
        if call.rows is None or scales is None:
            return None, None, None, None
        products = (gradient[call.given.bags] * call.rows[call.route.inverse]).sum(1)
        return None, products.to(scales.device, scales.dtype), None, None


def _is_usable_as_it_is(call: _Call, gradient: Tensor) -> bool:
    """Whether the output's gradient can be pushed without a copy, to a server that merges repeated ids."""
    table = call.table
    has_row_per_id = call.grows and call.given.bags is None and not call.route.is_unique
    if not has_row_per_id or table.gradients:
        return False
    return gradient.dtype is table.working_dtype and is_plain(gradient) and can_borrow()


def _takes_gradient(call: _Call) -> bool:
    """Whether the backward pass under way trains the table by this call's ids."""
    table = call.table
    if _collecting:
        tables, contributes = _collecting[-1]
        if table not in tables and not table.is_managed:
            raise PacelineError(
                f"The loss depends on table {table.name!r}, which was not in the model that the executor was "
                "given. Make it a submodule, or freeze it with requires_grad_(False)."
            )
        if not contributes or table not in tables:
            return False
    tracked = call.given.tracked
    return tracked is None or not tracked.is_filler


def _row_gradient(call: _Call, gradient: Tensor) -> RowGradient:
    """The gradient of each distinct row, from that of the output."""
    table = call.table
    route = call.route if call.route.is_unique else RoutedIds.of(call.route.ids, table.num_servers)
    rows = sum_rows(gradient, route.inverse, len(route.ids), call.given.bags, call.scales)
    if not call.grows:
        has_row = contents.have_rows(table, route)
        return RowGradient(RoutedIds.of(route.ids[has_row], table.num_servers), rows[has_row], None)
    is_counted_now = table.options.min_count > 1 and table.admits_at_step
    return RowGradient(route, rows, route.counts() if is_counted_now else None)
