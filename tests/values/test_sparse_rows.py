"""`SparseRows` against dense tensors."""

import pytest
import torch

from paceline import SparseRows


def test_repeated_ids_add():
    rows = SparseRows([2, 0, 2], torch.tensor([[1.0], [2.0], [4.0]]), 4)
    assert rows.to_dense().tolist() == rows.to_sparse().to_dense().tolist() == [[2], [0], [5], [0]]
    assert rows.shape == (4, 1) and rows.ids.dtype is torch.int64
    assert SparseRows([], torch.ones(0, 2), 1).to_dense().tolist() == [[0, 0]]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_every_sparse_layout():
    dense = torch.arange(48.0).view(4, 6, 2) * torch.tensor([1, 0, 0, 1]).view(4, 1, 1)
    matrix = dense[..., 0]
    sparse = [dense.to_sparse(dims) for dims in (1, 2, 3)] + [matrix.to_sparse_csr(), matrix.to_sparse_csc()]
    sparse += [matrix.to_sparse_bsr((2, 3)), matrix.to_sparse_bsc((2, 3)), torch.zeros(3, 2).to_sparse()]
    sparse += [torch.sparse_coo_tensor([[1, 1], [0, 0]], [1.0, 2.0], (2, 2))]
    sparse += [torch.sparse_coo_tensor(torch.empty(0, 1), torch.ones(1, 2, 2), (2, 2))]
    for tensor in sparse:
        assert torch.equal(SparseRows.from_sparse(tensor).to_dense(), tensor.to_dense())
    assert SparseRows.from_sparse(dense.to_sparse()).ids.tolist() == [0, 3]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (([3], torch.ones(1), 3), ValueError, "Row id 3 is outside"),
        (([-1], torch.ones(1), 3), ValueError, "Row id -1 is outside"),
        (([0, 1], torch.ones(1), 3), ValueError, "each of the 2 ids"),
        (([[0]], torch.ones(1), 3), ValueError, "one dimension"),
        (([0.5], torch.ones(1), 3), TypeError, "integers"),
        ((["a"], torch.ones(1), 3), TypeError, "integers"),
        (([0], torch.ones(1), 3.0), TypeError, "height"),
        (([0], torch.tensor(1), 3), ValueError, "at least one dimension"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        SparseRows(*arguments)
