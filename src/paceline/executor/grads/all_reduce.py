"""Sums gradients over the ranks: whole buckets, single slots, and gradients that were set aside."""

import numpy as np
import torch
from torch import Tensor

from paceline.collectives.group import Group
from paceline.collectives.sparse import sparse_zeros
from paceline.executor.grads.buckets import Bucket
from paceline.executor.grads.local import ASIDE, IN_SLOT, SPARSE_DIMS_SHIFT, LocalGradients
from paceline.kernels import compress
from paceline.kernels.compress import Compression


class GradientAllReduce:
    """The collectives that turn local gradients into joint ones, in place. All ranks call each method.

    Args:
        group: The ranks that step together.
        bucket_group: The same ranks, as the group on which buckets travel.
        compression: How buckets are compressed, if they are.
    """

    def __init__(
        self, gradients: LocalGradients, group: Group, bucket_group: Group, compression: Compression | None
    ) -> None:
        self._gradients = gradients
        self._group = group
        self._bucket_group = bucket_group
        self._compression = compression
        is_two_bit = compression is not None and compression.dtype is None
        self._residuals = torch.zeros_like(gradients.memory) if is_two_bit else None

    def residuals(self) -> dict[int, Tensor]:
        """What two-bit compression has left unsent on this rank, by parameter. It needs no other rank."""
        if self._residuals is None:
            return {}
        return {index: self._gradients.slot_in(self._residuals, index) for index in self._gradients.slots}

    def reduce_bucket(self, bucket: Bucket) -> None:
        """Sum a bucket. Of a fused one, a rank may get only the slices that it updates."""
        compression = self._compression
        flat = bucket.view_of(self._gradients.memory)
        self._gradients.zero_empty_slots(bucket)
        if compression is None and bucket.is_fused and not self._gradients.hooked:
            self._bucket_group.reduce_slices(flat)
        elif compression is None or not flat.is_floating_point():
            self._bucket_group.all_reduce(flat)
        elif compression.dtype is not None:
            rounded = flat.to(compression.dtype)
            self._bucket_group.all_reduce(rounded)
            flat.copy_(rounded)
        else:
            self._reduce_two_bit(bucket, flat, compression)

    def reduce_slot(self, index: int) -> None:
        """Sum one parameter's slot, in a bucket that is not summed whole."""
        slot = self._gradients.slots[index]
        if not self._gradients.flags[index] & IN_SLOT:
            slot.zero_()
        self._group.all_reduce(slot)

    def joint_gradient(self, index: int, flags: np.ndarray) -> Tensor:
        """A parameter's joint gradient: its slot, which is summed already, plus what ranks have set aside.

        `flags` has every rank's flags for the parameter.
        """
        gradients = self._gradients
        slot = gradients.slots[index] if (flags & IN_SLOT).any() else None
        sparse_dims = {own >> SPARSE_DIMS_SHIFT for own in flags.tolist() if own & ASIDE}
        if not sparse_dims:
            assert slot is not None
            return slot
        parameter = gradients.parameters[index]
        own = gradients.aside.get(index)
        if len(sparse_dims) == 1 and 0 not in sparse_dims:
            # Not coalesced, as one process's backward pass would leave it.
            total = self._group.sum_sparse(sparse_zeros(parameter, sparse_dims.pop()) if own is None else own)
        else:
            total = torch.zeros_like(parameter) if own is None else own.to_dense()
            self._group.all_reduce(total)
        return total if slot is None else slot.add_(total)

    def _reduce_two_bit(self, bucket: Bucket, flat: Tensor, compression: Compression) -> None:
        """A rank with no gradient for a parameter sends nothing for it, and keeps its residual."""
        gradients = self._gradients
        assert self._residuals is not None
        unused = [index for index in bucket.members if not gradients.flags[index] & IN_SLOT]
        idle_residuals = [gradients.slot_in(self._residuals, index) for index in unused]
        saved = [residual.clone() for residual in idle_residuals]
        for residual in idle_residuals:
            residual.zero_()
        own = compress.encode(flat, bucket.view_of(self._residuals), compression.threshold)
        for residual, values in zip(idle_residuals, saved, strict=True):
            residual.copy_(values)
        codes = own.new_empty(self._bucket_group.size, len(own))
        self._bucket_group.all_gather(codes, own)
        compression.decode_sum(flat, codes)
