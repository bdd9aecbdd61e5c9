"""The candidates between processes in `paceline bench channel`. Rank 0 sends, and its child sends back."""

import multiprocessing
from typing import Any

import paceline
from paceline.bench.workers.wire import QueueWorker, TensorRoundTripWorker


class ChannelWorker(TensorRoundTripWorker, QueueWorker):
    """Two `paceline.Channel`s of a given capacity, whose receivers own what they receive."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def make_queue(self) -> Any:
        """A channel."""
        return paceline.Channel(self._capacity)

    def round_trip(self) -> Any:
        """Send the tensor, and receive a new one."""
        self._requests.send(self.payload)
        return self._responses.recv().numpy()

    def echo_forever(self) -> None:
        """Send back each tensor."""
        for value in self._requests:
            self._responses.send(value)


class BorrowingChannelWorker(ChannelWorker):
    """Channels whose receivers borrow each tensor, which saves a copy."""

    def round_trip(self) -> Any:
        """Send the tensor, and borrow the response."""
        self._requests.send(self.payload)
        with self._responses.borrow() as value:
            return value.numpy()  # It is read before anything more is sent.

    def echo_forever(self) -> None:
        """Send back each tensor from where it lies."""
        while True:
            with self._requests.borrow() as value:
                self._responses.send(value)


class _Pipe:
    """The two ends of a `multiprocessing.Pipe`, used in one direction."""

    def __init__(self) -> None:
        self.sender, self.receiver = multiprocessing.Pipe()


class PipeWorker(QueueWorker):
    """Two pipes. They serve one sender and one receiver, and so need no lock and no feeder thread."""

    def make_queue(self) -> Any:
        """A pipe."""
        return _Pipe()

    def round_trip(self) -> Any:
        """Send the array, and receive a new one."""
        self._requests.sender.send(self.payload)
        return self._responses.receiver.recv()

    def echo_forever(self) -> None:
        """Send back each array."""
        while True:
            self._responses.sender.send(self._requests.receiver.recv())


class TorchQueueWorker(QueueWorker):
    """`torch.multiprocessing`'s queues. A tensor is copied once, to shared memory, and returns uncopied."""

    def make_queue(self) -> Any:
        """A queue that shares tensors."""
        import torch.multiprocessing

        self._from_numpy = torch.from_numpy
        return torch.multiprocessing.get_context("fork").Queue()

    def round_trip(self) -> Any:
        """Put a new tensor, since one that has been sent already lies in shared memory."""
        self._requests.put(self._from_numpy(self.payload))
        return self._responses.get().numpy()
