"""Sums of sparse COO tensors: the ranks gather each other's entries, and each adds them up alike."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from paceline._torch.tensors import sparse_parts
from paceline.collectives.call import CollectiveCall
from paceline.collectives.transport import Transport
from paceline.kernels.dtypes import dtype_name

# A blocking all-gather. It takes an output for each rank, and this rank's input.
AllGather = Callable[[Sequence[Tensor], Tensor], object]


def sparse_zeros(like: Tensor, sparse_dim: int) -> Tensor:
    """A COO tensor with no entries, and the shape, dtype and device of `like`."""
    indices = like.new_empty(sparse_dim, 0, dtype=torch.int64)
    values = like.new_empty(0, *like.shape[sparse_dim:])
    return torch.sparse_coo_tensor(indices, values, like.shape, check_invariants=False)


def uncoalesced_sum(tensor: Tensor, all_gather: AllGather, ranks: int) -> Tensor:
    """The sum of every rank's COO tensor: all their entries, in the order of the ranks."""
    indices, values = sparse_parts(tensor.detach())
    gathered = torch.empty(ranks, dtype=torch.int64, device="cpu")
    all_gather(gathered.split(1), torch.tensor([len(values)], device="cpu"))
    counts = gathered.tolist()

    def concatenate(rows: Tensor) -> Tensor:
        joined = rows.new_empty(sum(counts), *rows.shape[1:])
        all_gather(joined.split(counts), rows.contiguous())
        return joined

    all_indices = concatenate(indices.t()).t()
    all_values = concatenate(values)
    return torch.sparse_coo_tensor(all_indices, all_values, tensor.shape, check_invariants=False)


def all_reduce_sparse(tensor: Tensor, transport: Transport, ranks: int) -> None:
    """Replace a COO tensor's entries with the sum over all ranks, coalesced. It is one task of the queue."""
    spec = f"{dtype_name(tensor.dtype)}{list(tensor.shape)}, {tensor.sparse_dim()} sparse dimensions"
    transport.run(CollectiveCall(f"all_reduce(sparse {spec})"), ())  # A barrier, which compares that text.
    total = uncoalesced_sum(tensor, partial(_all_gather, transport), ranks)
    if total.is_floating_point():
        total = total.to(torch.promote_types(total.dtype, torch.float32))
    total = total.coalesce().to(tensor.dtype)
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(total)


def _all_gather(transport: Transport, outputs: Sequence[Tensor], tensor: Tensor) -> None:
    sizes = tuple(output.numel() for output in outputs)
    transport.run(CollectiveCall("all_gather", tensor.dtype, sizes, is_list=True), [tensor, *outputs])
