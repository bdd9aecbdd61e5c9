"""A contender between processes in `paceline bench channel`. Rank 0 sends, and its child sends back."""

import multiprocessing
from types import MappingProxyType
from typing import Any

import numpy as np

import paceline
from paceline.bench.workers import wire
from paceline.bench.workers.wire import QueueEnd, RayEnd


class _Channel(QueueEnd):
    def __init__(self, leads: bool, capacity: int) -> None:
        super().__init__(leads)
        self._capacity = capacity

    def make(self) -> Any:
        return paceline.Channel(self._capacity)

    def load(self, array: np.ndarray) -> None:
        import torch

        self.payload = torch.from_numpy(array)

    def trip(self) -> Any:
        self._forth.send(self.payload)
        return self._back.recv().numpy()

    def _answer(self) -> None:
        for value in self._forth:
            self._back.send(value)


class _Borrowed(_Channel):
    def trip(self) -> Any:
        self._forth.send(self.payload)
        with self._back.borrow() as value:
            return value.numpy()  # It is read before anything more is sent.

    def _answer(self) -> None:
        while True:
            with self._forth.borrow() as value:
                self._back.send(value)


class _Pipe(QueueEnd):
    """For one sender and one receiver, with no lock and no feeding thread."""

    def make(self) -> Any:
        return multiprocessing.Pipe()

    def trip(self) -> Any:
        self._forth[0].send(self.payload)
        return self._back[1].recv()

    def _answer(self) -> None:
        while True:
            self._back[0].send(self._forth[1].recv())


class _TorchQueue(QueueEnd):
    """Each trip's tensor is copied once, into shared memory. It comes back with no copy."""

    def make(self) -> Any:
        import torch.multiprocessing

        self._tensor = torch.from_numpy
        return torch.multiprocessing.get_context("fork").Queue()

    def trip(self) -> Any:
        self._forth.put(self._tensor(self.payload))
        return self._back.get().numpy()


class Player(wire.Player):
    ends = MappingProxyType(
        {
            "channel": _Channel,
            "borrowed": _Borrowed,
            "queue": QueueEnd,
            "pipe": _Pipe,
            "torch": _TorchQueue,
            "ray": RayEnd,
        }
    )
