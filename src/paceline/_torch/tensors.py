"""Private methods of tensors and storages. Each function has a slower or more cautious fall-back."""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, UntypedStorage

from paceline._torch.probe import PrivateApi

VERSION_COUNTER = PrivateApi("Detecting in-place changes by version counter", "torch:Tensor._version")
FOREACH_COPY = PrivateApi("Copying many tensors in one call", "torch:_foreach_copy_")
RAW_SPARSE = PrivateApi("Reading sparse tensors uncoalesced", "torch:Tensor._indices", "torch:Tensor._values")
STORAGE_USE_COUNT = PrivateApi(
    "Reusing memory that no other tensor views",
    "torch._C:_storage_Use_Count",
    "torch:Tensor._is_view",
    probe=lambda: torch.UntypedStorage()._cdata,
)

VIEW_BASE = PrivateApi("Following a loss that is built in a view", "torch:Tensor._base")
STORAGE_SWAP = PrivateApi(
    "Moving a parameter together with its views", "torch:UntypedStorage._swap_data_ptr_"
)

_unique_versions = itertools.count(1)


def version(tensor: Tensor) -> int:
    """The number of in-place changes to `tensor`. Without the counter, each call reports a new change."""
    return tensor._version if VERSION_COUNTER.is_available else next(_unique_versions)


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """The `version` of each tensor, without a Python call for each."""
    if VERSION_COUNTER.is_available:
        return [tensor._version for tensor in tensors]
    return [next(_unique_versions)] * len(tensors)


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of. None if it is no view, or if that cannot be told."""
    return tensor._base if VIEW_BASE.is_available else None


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target. There must be at least one."""
    if FOREACH_COPY.is_available:
        torch._foreach_copy_(list(targets), list(sources))
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a COO tensor, outside autograd. An index may occur more than once."""
    if RAW_SPARSE.is_available:
        return tensor._indices(), tensor._values()
    coalesced = tensor.detach().coalesce()
    return coalesced.indices(), coalesced.values()


def may_have_aliases(tensor: Tensor) -> bool:
    """Whether any tensor but this one and its base may view its storage. True if that cannot be told."""
    if not STORAGE_USE_COUNT.is_available:
        return True
    return _use_count(tensor) > _use_count_when_alone() + tensor._is_view()


def _use_count(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


@functools.cache
def _use_count_when_alone() -> int:
    """Measured, since it includes the references that the question itself makes."""
    return _use_count(torch.empty(1, device="cpu"))


def swap_memory(first: UntypedStorage, second: UntypedStorage) -> None:
    """Exchange the memory of two storages of one size, so that all their views move. Needs `STORAGE_SWAP`."""
    swap = first._swap_data_ptr_  # type: ignore[attr-defined, unused-ignore]
    swap(second)
