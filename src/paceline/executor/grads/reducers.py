"""When buckets are all-reduced: after the backward pass, or during it on a thread or on a CUDA stream.

A reducer gives the graph one operation for each bucket. Where they overlap the pass, the pass releases each
bucket as it completes, and the scheduler starts its operation at once. They all write one variable, so every
rank starts them in the layout's order, whatever order its pass completes them in.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from paceline import gpu
from paceline.collectives.group import Group
from paceline.executor import variables
from paceline.executor.grads.buckets import Bucket
from paceline.executor.grads.local import IN_SLOT
from paceline.executor.grads.metadata import StepMetadata
from paceline.graph.scheduler import Start
from paceline.graph.ssa import Operation

Reduce = Callable[[Bucket], None]


class BucketReducer:
    """All-reduces buckets after the backward pass, on `group`.

    That is best in shared memory, where the reduction is work for the very cores that the pass is using.
    """

    start: Start | None = None  # How the scheduler starts the operations that are not inline.

    def __init__(self, group: Group) -> None:
        self.group = group

    def operations(self, buckets: Sequence[Bucket], reduce: Reduce) -> list[Operation]:
        """The operations that call `reduce` for these buckets."""
        return [
            Operation(
                f"all-reduce {bucket.name}",
                partial(_reduce_if_used, reduce),
                arguments=(bucket.name, variables.METADATA),
                results=(bucket.name,),
                writes=(variables.COLLECTIVES,),
                inline=True,
            )
            for bucket in buckets
        ]

    def can_overlap(self, has_collectives: bool) -> bool:
        """Whether buckets may leave during a backward pass, which may hold collectives of its own."""
        return False

    def note_gradient(self) -> None:
        """During an overlapped pass: a gradient has just been put in its slot."""

    def wait(self) -> None:
        """Make later work wait for the all-reduces that have started."""


class ThreadReducer(BucketReducer):
    """All-reduces buckets over a network, on another thread, while the backward pass goes on.

    `group` must be used for nothing else: the pass's own collectives would fall between the buckets
    differently on each rank.
    """

    def operations(self, buckets: Sequence[Bucket], reduce: Reduce) -> list[Operation]:
        """The operations that call `reduce` for these buckets."""
        return [_overlapped(bucket, reduce) for bucket in buckets]

    def can_overlap(self, has_collectives: bool) -> bool:
        """Always, since the buckets have a group to themselves."""
        return True


class StreamReducer(BucketReducer):
    """All-reduces buckets on a GPU, on a stream of their own, while the backward pass goes on.

    The host only launches them, so each operation runs at once in the thread that made it ready.
    """

    def __init__(self, group: Group, device: torch.device) -> None:
        super().__init__(group)
        self.start = lambda work: work()
        self._device = device
        self._stream = gpu.new_stream(device)
        self._gradient_streams: set[torch.cuda.Stream] = set()
        self._has_launched = False

    def operations(self, buckets: Sequence[Bucket], reduce: Reduce) -> list[Operation]:
        """The operations that launch `reduce` for these buckets, and one that waits for them all."""
        names = tuple(bucket.name for bucket in buckets)
        launches = [_overlapped(bucket, partial(self._launch, reduce)) for bucket in buckets]
        return [*launches, Operation("wait for buckets", self.wait, reads=names, writes=names, inline=True)]

    def can_overlap(self, has_collectives: bool) -> bool:
        """Not beside the pass's own collectives, which would fall between them differently on each rank."""
        return not has_collectives

    def note_gradient(self) -> None:
        """Note the current stream. Autograd computes a gradient on the one that its forward pass ran on."""
        self._gradient_streams.add(gpu.stream(self._device))

    def wait(self) -> None:
        """Make the current stream wait. It owns the buckets' memory, so it must also after a failure."""
        if self._has_launched:
            gpu.stream(self._device).wait_stream(self._stream)
        self._gradient_streams = set()
        self._has_launched = False

    def _launch(self, reduce: Reduce, bucket: Bucket) -> None:
        self.note_gradient()
        self._has_launched = True
        for stream in self._gradient_streams:
            self._stream.wait_stream(stream)
        with gpu.on(self._stream), torch.no_grad():
            reduce(bucket)


def _reduce_if_used(reduce: Reduce, bucket: Bucket, metadata: StepMetadata) -> Bucket:
    if (metadata.flags[:, bucket.members] & IN_SLOT).any():
        reduce(bucket)
    return bucket


def _overlapped(bucket: Bucket, reduce: Reduce) -> Operation:
    """An all-reduce that needs only its bucket. It cannot skip one that no rank has used: none knows yet."""

    def run(ready: Bucket) -> Bucket:
        reduce(ready)
        return ready

    return Operation(
        f"all-reduce {bucket.name}",
        run,
        arguments=(bucket.name,),
        results=(bucket.name,),
        writes=(variables.BUCKET_COLLECTIVES,),
    )
