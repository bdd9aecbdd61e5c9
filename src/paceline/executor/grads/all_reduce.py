"""Sums the ranks' gradients, so that every rank holds the joint gradient."""

import numpy as np
import torch
from torch import Tensor

from paceline.collectives.group import Group
from paceline.collectives.objects import gather_rows
from paceline.executor.grads.buckets import Bucket
from paceline.executor.grads.local import ASIDE, IN_SLOT, Gradients
from paceline.kernels import compress
from paceline.kernels.compress import Compression


class Reduction:
    """Buckets travel on `wire`. Where they overlap the backward pass that is a group of their own, because
    the collectives of the pass itself would fall between them differently on each rank.
    """

    def __init__(
        self, gradients: Gradients, group: Group, wire: Group, compression: Compression | None
    ) -> None:
        self._gradients, self._group, self._wire, self._compression = gradients, group, wire, compression
        has_residuals = compression is not None and compression.dtype is None
        self._residuals = torch.zeros_like(gradients.memory) if has_residuals else None

    def residuals_by_parameter(self) -> dict[int, Tensor]:
        gradients, residuals = self._gradients, self._residuals
        return (
            {}
            if residuals is None
            else {index: gradients.slot_in(residuals, index) for index in gradients.slots}
        )

    def reduce_bucket(self, bucket: Bucket) -> None:
        flat, compression = bucket.within(self._gradients.memory), self._compression
        self._gradients.fill(bucket)
        if compression is None and bucket.is_fused and not self._gradients.hooked:
            self._wire.reduce_slices(flat)
        elif compression is None or not flat.is_floating_point():
            self._wire.all_reduce(flat)
        elif compression.dtype is not None:
            rounded = flat.to(compression.dtype)
            self._wire.all_reduce(rounded)
            flat.copy_(rounded)
        else:
            self._reduce_codes(bucket, flat, compression.threshold)

    def reduce_slot(self, index: int) -> None:
        slot = self._gradients.slots[index]
        self._group.all_reduce(slot if self._gradients.marks[index] & IN_SLOT else slot.zero_())

    def joint_gradient(self, index: int, marks: np.ndarray) -> Tensor:
        """Called by all ranks for a parameter whose slot is reduced, with every rank's mark for it."""
        gradients, parameter = self._gradients, self._gradients.parameters[index]
        slot = gradients.slots[index] if (marks & IN_SLOT).any() else None
        depths = {mark >> 2 for mark in marks.tolist() if mark & ASIDE}
        if not depths:
            assert slot is not None
            return slot
        own = gradients.aside.get(index)
        if len(depths) == 1 and (depth := depths.pop()):
            total = self._join_sparse(own, parameter, depth)
        else:
            total = torch.zeros_like(parameter) if own is None else own.to_dense()
            self._group.all_reduce(total)
        return total if slot is None else slot.add_(total)

    def _join_sparse(self, own: Tensor | None, parameter: Tensor, depth: int) -> Tensor:
        """All ranks' entries, not yet coalesced, as one process's backward pass would leave them."""
        indices = parameter.new_empty(0, depth, dtype=torch.int64) if own is None else own._indices().t()
        values = parameter.new_empty(0, *parameter.shape[depth:]) if own is None else own._values()
        indices, values = (gather_rows(self._group, rows)[0] for rows in (indices, values))
        return torch.sparse_coo_tensor(indices.t(), values, parameter.shape, check_invariants=False)

    def _reduce_codes(self, bucket: Bucket, flat: Tensor, threshold: float) -> None:
        """A rank with no gradient for a parameter sends nothing for it, and keeps its residual."""
        gradients, residuals = self._gradients, self._residuals
        assert residuals is not None
        idle = [gradients.slot_in(residuals, i) for i in bucket.members if not gradients.marks[i] & IN_SLOT]
        kept = [part.clone() for part in idle]
        for part in idle:
            part.zero_()
        own = compress.encode(flat, bucket.within(residuals), threshold)
        for part, values in zip(idle, kept, strict=True):
            part.copy_(values)
        codes = own.new_empty(self._wire.size, len(own))
        self._wire.all_gather(codes, own)
        compress.decode_sum(flat, codes, threshold)
