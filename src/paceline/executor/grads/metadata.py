"""What the ranks tell each other after a backward pass."""

from collections.abc import Sequence

import numpy as np
import torch

from paceline.collectives.group import Group


class StepMetadata:
    """Every rank's part of the loss, its time spent waiting, and where it has gradients.

    The arrays keep their addresses, which the sharded optimizer's kernel holds.

    Attributes:
        flags: A row for each rank, with its `LocalGradients.flags`.
        waits: For each rank, the seconds that it has waited for others in all steps so far.
    """

    def __init__(self, group: Group, parameters: int, tables: int) -> None:
        fields = [
            ("loss", "f8"),
            ("waited", "f8"),
            ("flags", "u1", (parameters,)),
            ("tables", "?", (tables,)),
        ]
        record = np.dtype(fields, align=True)
        self._group = group
        self._own_bytes = torch.zeros(record.itemsize, dtype=torch.uint8)
        self._all_bytes = self._own_bytes.repeat(group.size)
        own = self._own_bytes.numpy().view(record)
        everyones = self._all_bytes.numpy().view(record)
        self._own_loss = own["loss"]
        self._own_waited = own["waited"]
        self._own_flags = own["flags"][0]
        self._own_tables = own["tables"][0]
        self._losses = everyones["loss"]
        self._tables = everyones["tables"]
        self.waits = everyones["waited"]
        self.flags = everyones["flags"]

    def all_gather(self, loss: float, waited: float, flags: np.ndarray, tables: Sequence[bool]) -> None:
        """Give this rank's metadata and receive the others'. `tables` says which have a gradient here."""
        self._own_loss[0] = loss
        self._own_waited[0] = waited
        self._own_flags[:] = flags
        if tables:
            self._own_tables[:] = tables
        self._group.exchange("the end of a backward pass", self._all_bytes, self._own_bytes)

    def joint_loss(self) -> float:
        """The sum of the ranks' parts of the loss."""
        return sum(self._losses.tolist())

    def used_parameters(self) -> list[bool]:
        """For each parameter, whether it has a gradient on any rank."""
        return np.logical_or.reduce(self.flags).tolist()

    def used_tables(self) -> list[bool]:
        """For each embedding table, whether it has a gradient on any rank."""
        return np.logical_or.reduce(self._tables).tolist()
