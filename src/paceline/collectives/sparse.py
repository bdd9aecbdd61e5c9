"""The all-reduce of sparse tensors: ranks gather each other's entries, and each adds them up alike."""

from collections.abc import Callable, Sequence

import torch

from paceline.collectives.call import Call
from paceline.kernels.dtypes import dtype_name


def sum_sparse(tensor: torch.Tensor, run: Callable[[Call, Sequence[torch.Tensor]], None], ranks: int) -> None:
    """Replace a COO tensor's entries with the sum over all ranks, coalesced."""
    shape, depth = tensor.shape, tensor.sparse_dim()
    run(Call(f"all_reduce(sparse {dtype_name(tensor.dtype)}{list(shape)}, {depth} sparse dimensions)"), ())
    indices, values = tensor._indices().t().contiguous(), tensor.detach()._values().contiguous()
    counts = torch.empty(ranks, dtype=torch.int64)
    run(Call("all_gather", torch.int64, 1), [torch.tensor([len(values)]), counts])

    def gather(rows: torch.Tensor) -> torch.Tensor:
        joined = rows.new_empty(int(counts.sum()), *rows.shape[1:])
        run(Call("all_gather", rows.dtype, tuple((counts * rows.shape[1:].numel()).tolist())), [rows, joined])
        return joined

    indices, values = gather(indices).t(), gather(values)
    wide = torch.promote_types(values.dtype, torch.float32) if values.is_floating_point() else values.dtype
    total = torch.sparse_coo_tensor(indices, values.to(wide), shape, check_invariants=False).coalesce()
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(total.to(tensor.dtype))
