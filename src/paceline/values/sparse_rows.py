"""`SparseRows`: a few rows of a tall tensor."""

import operator
from typing import Any

import torch
from torch import Tensor

from paceline._torch.tensors import sparse_parts
from paceline.values.arguments import as_integers, require_dense


class SparseRows:
    """A tensor of `height` rows that is zero but for `values[i]` added to row `ids[i]`.

    Tensors are kept, not copied.

    Args:
        ids: Row numbers, as a 1-D tensor, array or list. They may be unsorted and repeated.
        values: A dense tensor with a row for each id.
        height: The number of rows of the whole tensor.

    Raises:
        TypeError: An argument is not of such a type.
        ValueError: The lengths of `ids` and `values` differ, or an id is outside the height.
    """

    __slots__ = ("height", "ids", "values")

    def __init__(self, ids: Any, values: Tensor, height: int) -> None:
        self.ids = as_integers(ids, "ids")
        self.values = require_dense(values, "values")
        try:
            self.height = operator.index(height)
        except TypeError:
            raise TypeError(f"height must be an int, not {type(height).__name__}.") from None
        if not 0 <= self.height < 1 << 63:
            raise ValueError(f"height must be from 0 to 2**63 - 1, not {height}.")
        count = self.ids.numel()
        if values.shape[0] != count:
            raise ValueError(f"values must have a row for each of the {count} ids, not {values.shape[0]}.")
        if count:
            low, high = map(int, torch.aminmax(self.ids))
            if low < 0 or high >= self.height:
                raise ValueError(f"Row id {low if low < 0 else high} is outside a height of {height} rows.")

    @classmethod
    def from_sparse(cls, tensor: Tensor) -> "SparseRows":
        """The rows in which a sparse tensor has entries.

        Args:
            tensor: A sparse tensor of any layout, with one dimension or more. It is detached.

        Raises:
            TypeError: It is not a sparse tensor.
            ValueError: It has no dimensions.
        """
        if not isinstance(tensor, Tensor) or "sparse" not in str(tensor.layout):
            found = f"a {tensor.layout} tensor" if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"from_sparse takes a sparse tensor, not {found}.")
        if not tensor.dim():
            raise ValueError("from_sparse takes a tensor with rows, not one of no dimensions.")
        tensor = tensor.detach() if tensor.is_sparse else tensor.detach().to_sparse_coo()
        height = tensor.shape[0]
        indices, entries = sparse_parts(tensor)
        if tensor.sparse_dim() == 0:
            return cls(torch.arange(height, device=tensor.device), tensor.to_dense(), height)
        if tensor.sparse_dim() == 1:
            return cls(indices[0], entries, height)
        ids, positions = indices[0].unique(return_inverse=True)
        rows = entries.new_zeros(len(ids), *tensor.shape[1:])
        return cls(ids, rows.index_put_((positions, *indices[1:]), entries, accumulate=True), height)

    @property
    def shape(self) -> torch.Size:
        """The shape of the whole tensor."""
        return torch.Size((self.height, *self.values.shape[1:]))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of `values`."""
        return self.values.dtype

    def to_dense(self) -> Tensor:
        """The whole tensor, in which the rows of a repeated id are summed."""
        return self.values.new_zeros(self.shape).index_add_(0, self.ids.to(self.values.device), self.values)

    def to_sparse(self) -> Tensor:
        """An uncoalesced COO tensor over the same memory, like the gradient of a sparse embedding."""
        ids = self.ids.to(self.values.device)[None]
        return torch.sparse_coo_tensor(ids, self.values, self.shape, check_invariants=False)

    def __repr__(self) -> str:
        return f"SparseRows(ids={self.ids!r}, values={self.values!r}, height={self.height})"
