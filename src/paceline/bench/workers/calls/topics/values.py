"""`Ragged` and `SparseRows`, beside nested and sparse tensors."""

from functools import partial

import torch
from torch import Tensor

from paceline import Ragged, SparseRows
from paceline.bench.models.networks import TINY_WIDTH
from paceline.bench.workers.calls.pairs import Calls, CallWithEffect, pair

_LONGEST = 13
_by_sequences = partial(pair, unit="sequences", small=3, large=1_013)
_by_rows = partial(pair, unit="rows", small=7, large=5_003)


def _sequences(count: int) -> tuple[Ragged, Tensor]:
    lengths = torch.randint(1, _LONGEST, (count,))
    ragged = Ragged.from_lengths(torch.rand(int(lengths.sum()), 5), lengths)
    return ragged, ragged.to_nested()


def _rows(count: int) -> tuple[SparseRows, Tensor]:
    rows = SparseRows(torch.randint(count, (count,)), torch.rand(count, TINY_WIDTH), count)
    return rows, rows.to_sparse()


@_by_sequences("Ragged: from_lengths", peer="nested_tensor_from_jagged")
def _from_lengths(is_ours: bool, count: int) -> Calls:
    ragged, _ = _sequences(count)
    values = ragged.values
    lengths = ragged.lengths

    def theirs() -> Tensor:
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        return torch.nested.nested_tensor_from_jagged(values, offsets).offsets()  # type: ignore[attr-defined]

    yield (lambda: Ragged.from_lengths(values, lengths).offsets) if is_ours else theirs


@_by_sequences("Ragged: to_padded", peer="to_padded_tensor")
def _to_padded(is_ours: bool, count: int) -> Calls:
    ragged, nested = _sequences(count)
    yield ragged.to_padded if is_ours else partial(nested.to_padded_tensor, 0.0)


@_by_sequences("Ragged: from_padded", peer="a mask")
def _from_padded(is_ours: bool, count: int) -> Calls:
    padded = torch.rand(count, _LONGEST, 5)
    lengths = torch.randint(_LONGEST, (count,))
    if is_ours:
        yield lambda: Ragged.from_padded(padded, lengths).values
    else:
        yield lambda: padded[torch.arange(_LONGEST) < lengths[:, None]]


@_by_sequences("Ragged: from_nested", peer="values and offsets", large=211)
def _from_nested(is_ours: bool, count: int) -> Calls:
    _, nested = _sequences(count)
    if is_ours:
        yield lambda: Ragged.from_nested(nested).values
    else:
        yield lambda: nested.contiguous().values().clone()


@_by_sequences("Ragged: iteration", peer="split", large=211)
def _iteration(is_ours: bool, count: int) -> Calls:
    ragged, _ = _sequences(count)
    if is_ours:
        yield lambda: list(ragged)
    else:
        yield lambda: ragged.values.split(ragged.offsets.diff().tolist())


@_by_sequences("Ragged: a slice", peer="slices of tensors")
def _slice(is_ours: bool, count: int) -> Calls:
    ragged, _ = _sequences(count)

    def ours() -> tuple[Tensor, Tensor]:
        part = ragged[1:]
        return part.values, part.offsets

    def theirs() -> tuple[Tensor, Tensor]:
        return ragged.values[int(ragged.offsets[1]) :], ragged.offsets[1:] - ragged.offsets[1]

    yield ours if is_ours else theirs


@_by_rows("SparseRows: make", peer="sparse_coo_tensor, checked")
def _making(is_ours: bool, count: int) -> Calls:
    rows, _ = _rows(count)
    if is_ours:
        yield CallWithEffect(
            partial(SparseRows, rows.ids, rows.values, count),
            read=lambda: SparseRows(rows.ids, rows.values, count).to_dense(),
        )
    else:
        yield partial(torch.sparse_coo_tensor, rows.ids[None], rows.values, rows.shape, check_invariants=True)


@_by_rows("SparseRows: to_dense", peer="to_dense")
def _to_dense(is_ours: bool, count: int) -> Calls:
    rows, sparse = _rows(count)
    yield rows.to_dense if is_ours else sparse.to_dense
