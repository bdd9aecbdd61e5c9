"""The model's embedding tables in a step. Their store sums the ranks' gradients, and updates the rows."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from paceline.collectives.group import Group
from paceline.collectives.objects import agree_on_items
from paceline.executor import variables
from paceline.executor.grads.metadata import StepMetadata
from paceline.graph.ssa import Operation
from paceline.kernels.embedding.row_moves import merge_repeats, sum_rows
from paceline.store.client.operations import StoreCall
from paceline.tables import autograd
from paceline.tables.routing import RoutedIds
from paceline.tables.table import Table, push_calls


class EmbeddingTables:
    """The tables that an executor weights, clips and updates together with the parameters.

    Args:
        world: All ranks of the job, which all make this.
        group: The ranks that step together.

    Raises:
        ValueError: A table's store does not fit the ranks that step together.
    """

    def __init__(self, tables: Sequence[Table], world: Group, group: Group) -> None:
        self._tables = list(tables)
        self._group = group
        self._pushes: list[StoreCall] = []
        self.gradient_variables = (variables.TABLE_GRADIENTS,) if tables else ()
        names = ", ".join(repr(table.name) for table in tables) or "none"
        agree_on_items(world, {"The list of tables": names}, "Every rank must have the same model.")
        for table in tables:
            _check_store(table, world, group)

    def __len__(self) -> int:
        return len(self._tables)

    @contextlib.contextmanager
    def managed(self, lr_factor: float) -> Iterator[None]:
        """While the executor updates the tables, at `lr_factor` times their learning rates."""
        with contextlib.ExitStack() as stack:
            for table in self._tables:
                stack.enter_context(table.managed(lr_factor))
            yield

    def operations(self) -> list[Operation]:
        """Their part of a step's update, which is empty if there is no table."""
        if not self._tables:
            return []
        push = Operation(
            "push to tables",
            self._push,
            arguments=(variables.METADATA,),
            reads=(variables.TABLE_GRADIENTS,),
            writes=(variables.TABLES,),
            inline=True,
        )
        return [push]

    def have_gradients(self) -> list[bool]:
        """For each table, whether it has a gradient on this rank."""
        return [bool(table.gradients) for table in self._tables]

    def collecting(self, contributes: bool) -> contextlib.AbstractContextManager:
        """Around a backward pass: only these tables take its gradients, and only if it `contributes`."""
        return autograd.collect_grads(self._tables, contributes)

    @contextlib.contextmanager
    def earlier_gradients_set_aside(self) -> Iterator[None]:
        """Around a step that leaves its gradients, added to earlier ones, for the tables' own `step`."""
        earlier = [table.gradients.total() for table in self._tables]
        self.clear_gradients()
        try:
            yield
        finally:
            for table, gradient in zip(self._tables, earlier, strict=True):
                if gradient:
                    table.gradients.add(gradient)

    def warn_of_unapplied_gradients(self) -> None:
        """Warn of each table that has a gradient, in a loop that has cleared those of its parameters."""
        for table in self._among(self.have_gradients()):
            warnings.warn(
                f"Table {table.name!r} still has the gradient of an earlier backward, though the "
                "parameters have none. It learns only if you call its step() beside optimizer.step().",
                stacklevel=3,
            )

    def scale(self, factor: float) -> None:
        """Multiply this rank's gradients."""
        for table in self._tables:
            table.gradients.scale(factor)

    def sum_of_squares(self, metadata: StepMetadata) -> float:
        """The squared norm of the joint gradients. All ranks call it."""
        used = self._among(metadata.used_tables())
        squares = torch.zeros(1, dtype=torch.float64)
        for table in used:
            squares += torch.linalg.vector_norm(self._joint_rows(table), dtype=torch.float64) ** 2
        if used:
            self._group.all_reduce(squares)
        return squares.item()

    def wait_for_pushes(self) -> None:
        """Wait until the stores have applied the last step's gradients, and raise their errors."""
        while self._pushes:
            self._pushes.pop().wait()

    def clear_gradients(self) -> None:
        """Drop this rank's gradients."""
        for table in self._tables:
            table.gradients.clear()

    def _push(self, metadata: StepMetadata) -> None:
        """The next look-up waits for these pushes, so the step need not."""
        self.wait_for_pushes()
        calls = push_calls(self._among(metadata.used_tables()))
        self._pushes = [call.client.post(call) for call in calls]

    def _among(self, chosen: Sequence[bool]) -> list[Table]:
        return [table for table, is_chosen in zip(self._tables, chosen, strict=True) if is_chosen]

    def _joint_rows(self, table: Table) -> torch.Tensor:
        """The rows of the joint gradient whose ids hash to this rank."""
        group = self._group
        own, rows, _ = table.gradient()
        if group.size == 1:
            return rows
        route = RoutedIds.of(own.ids, group.size)
        send_counts = torch.from_numpy(np.diff(route.bounds))
        receive_counts = torch.empty(group.size, dtype=torch.int64)
        group.all_to_all(receive_counts.split(1), send_counts.split(1))
        splits = receive_counts.tolist(), send_counts.tolist()
        received_ids = receive_counts.new_empty(int(receive_counts.sum()))
        received_rows = rows.new_empty(len(received_ids), table.width)
        group.all_to_all_rows(received_ids, torch.from_numpy(route.ids), *splits)
        group.all_to_all_rows(received_rows, sum_rows(rows, route.inverse, len(rows)), *splits)
        _, merged = merge_repeats(received_ids.numpy(), received_rows)
        return merged


def _check_store(table: Table, world: Group, group: Group) -> None:
    name = table.name
    worker = table.client.worker
    if worker.size != world.size and (worker.is_sync or worker.size > 1):
        raise ValueError(
            f"Table {name!r} is in a store of {worker.size} workers, not the job's {world.size}."
        )
    if worker.is_sync and group.size != world.size:
        raise ValueError(
            f"Table {name!r} is synchronous, and would make the ranks wait for each other. Make it "
            'with store=paceline.kvstore.create("dist_async").'
        )
