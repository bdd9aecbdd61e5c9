"""What the ranks tell each other after a backward pass."""

import numpy as np
import torch

from paceline.collectives.group import Group
from paceline.executor.embeddings import Tables
from paceline.executor.grads.local import Gradients
from paceline.executor.strategies.base import WAITS
from paceline.graph.trace import Timeline
from paceline.shm.segment import aligned


class Tally:
    """Each rank's part of the loss, its seconds of waiting, and a row of its marks for the parameters."""

    def __init__(self, group: Group, gradients: Gradients, tables: Tables, timeline: Timeline) -> None:
        self._group, self._gradients, self._tables, self._timeline = group, gradients, tables, timeline
        end = 16 + len(gradients.parameters)
        self._heard = torch.zeros(group.size, aligned(end + len(tables), 8), dtype=torch.uint8)
        self._told = torch.zeros_like(self._heard[0])
        heard, told = self._heard.numpy(), self._told.numpy()
        self.losses, self.waits = heard[:, :16].view(np.float64).T
        self.marks, self._table_marks = heard[:, 16:end], heard[:, end:][:, : len(tables)]
        self._own_figures, self._own_marks = told[:16].view(np.float64), told[16:end]
        self._own_table_marks = told[end:][: len(tables)]
        self.own_loss = 0.0

    def meet(self) -> None:
        self._own_figures[0] = self.own_loss
        self._own_figures[1] = sum(map(self._timeline.seconds.__getitem__, WAITS))
        self._own_marks[:] = self._gradients.marks
        if self._tables:
            self._own_table_marks[:] = self._tables.marks()
        self._group.exchange("the end of a backward pass", self._heard, self._told)

    def used_tables(self) -> list[bool]:
        """Which tables have a gradient on any rank."""
        return np.logical_or.reduce(self._table_marks).tolist()
