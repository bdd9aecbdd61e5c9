"""The model's embedding tables in a step. Their store sums the ranks' gradients, and updates the rows."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from paceline.collectives.group import Group
from paceline.collectives.objects import agree_on_items
from paceline.kernels.embedding.row_moves import merge_repeats, sum_rows
from paceline.store.client.operations import StoreCall
from paceline.tables import autograd
from paceline.tables.routing import Route
from paceline.tables.table import Table, pushes


class Tables(list[Table]):
    """`job` is all ranks, and `group` those that step together. Learning rates are taken times `rate`."""

    def __init__(self, tables: Sequence[Table], job: Group, group: Group, rate: float) -> None:
        super().__init__(tables)
        self._group, self._sent = group, list[StoreCall]()
        names = ", ".join(repr(table.key[0]) for table in tables) or "none"
        agree_on_items(job, {"The list of tables": names}, "Every rank must have the same model.")
        for table in tables:
            place, name = table.client.place, table.key[0]
            if place.size != job.size and (place.is_sync or place.size > 1):
                raise ValueError(
                    f"Table {name!r} is in a store of {place.size} workers, not the job's {job.size}."
                )
            if place.is_sync and group.size != job.size:
                raise ValueError(
                    f"Table {name!r} is synchronous, and would make the ranks wait for each other. Make it "
                    'with store=paceline.kvstore.create("dist_async").'
                )
        for table in tables:
            table.managers, table.rate = table.managers + 1, rate

    def marks(self) -> list[bool]:
        return [bool(table.gradients) for table in self]

    def warn_of_leftovers(self) -> None:
        for table in self._among(self.marks()):
            warnings.warn(
                f"Table {table.key[0]!r} still has the gradient of an earlier backward, though the "
                "parameters have none. It learns only if you call its step() beside optimizer.step().",
                stacklevel=3,
            )

    def hearing(self, matters: bool) -> contextlib.AbstractContextManager:
        """Around a backward pass."""
        return autograd.only(self, matters)

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Around a step that leaves its gradients, beside earlier ones, for the tables' own `step`."""
        earlier = [table.gradients.total() for table in self]
        self.clear_gradients()
        try:
            yield
        finally:
            for table, gradient in zip(self, earlier, strict=True):
                if gradient:
                    table.gradients.add(gradient)

    def scale(self, factor: float) -> None:
        for table in self:
            table.gradients.scale(factor)

    def sum_of_squares(self, used: Sequence[bool]) -> float:
        """Of the joint gradients. Each rank takes the ids that hash to it."""
        squares = torch.zeros(1, dtype=torch.float64)
        for table in self._among(used):
            squares += torch.linalg.vector_norm(self._share(table), dtype=torch.float64) ** 2
        if any(used):
            self._group.all_reduce(squares)
        return squares.item()

    def push(self, used: Sequence[bool]) -> None:
        """The next look-up waits for these rounds, so the step need not."""
        self.settle()
        self._sent = [call.client.post(call) for call in pushes(self._among(used))]

    def settle(self) -> None:
        while self._sent:
            self._sent.pop().wait()

    def clear_gradients(self) -> None:
        for table in self:
            table.gradients.clear()

    def close(self) -> None:
        for table in self:
            table.managers, table.rate = table.managers - 1, table.rate if table.managers > 1 else 1.0

    def _among(self, used: Sequence[bool]) -> list[Table]:
        return [table for table, is_used in zip(self, used, strict=True) if is_used]

    def _share(self, table: Table) -> torch.Tensor:
        (own, rows, _), group = table.gradient(), self._group
        if group.size == 1:
            return rows
        route = Route.of(own.ids, group.size)
        sent, due = torch.from_numpy(np.diff(route.bounds)), torch.empty(group.size, dtype=torch.int64)
        group.all_to_all(due.split(1), sent.split(1))
        ids, share = due.new_empty(int(due.sum())), rows.new_empty(int(due.sum()), table.width)
        group.all_to_all_rows(ids, torch.from_numpy(route.ids), due.tolist(), sent.tolist())
        group.all_to_all_rows(share, sum_rows(rows, route.places, len(rows)), due.tolist(), sent.tolist())
        return merge_repeats(ids.numpy(), share)[1]
