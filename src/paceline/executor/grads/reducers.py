"""Sums buckets on a GPU, on a stream of their own, while the backward pass goes on."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from paceline import gpu
from paceline.executor.grads.buckets import Bucket


class BucketStream:
    """Buckets launch in their layout's order on every rank, whatever order a pass finishes them in.

    The host only launches. Events make the stream wait for a bucket's gradients, and the optimizer for it.
    """

    def __init__(
        self, device: torch.device, buckets: Sequence[Bucket], reduce: Callable[[Bucket], None]
    ) -> None:
        self._device, self._buckets, self._reduce = device, buckets, reduce
        self._stream, self._ready, self._launched = gpu.new_stream(device), set[Bucket](), 0
        self._sources: set[Any] = set()

    def note_source(self) -> None:
        """A gradient comes from the current stream. Autograd uses the one that its forward pass ran on."""
        self._sources.add(gpu.stream(self._device))

    def release(self, *buckets: Bucket) -> None:
        """Their gradients have all been launched, on the current stream or on one that was noted."""
        self.note_source()
        self._ready.update(buckets)
        while (
            self._launched < len(self._buckets) and (bucket := self._buckets[self._launched]) in self._ready
        ):
            self._launched += 1
            for source in self._sources:
                self._stream.wait_stream(source)
            with gpu.on(self._stream), torch.no_grad():
                self._reduce(bucket)

    def join(self) -> None:
        """Also after a failure: the buckets' memory belongs to the current stream, which may reuse it."""
        if self._launched:
            gpu.stream(self._device).wait_stream(self._stream)
        self._ready, self._sources, self._launched = set(), set(), 0
