"""The parts of `DataLoader` that are not public: pinning a batch, and copying a loader."""

import copy
import importlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader

from paceline._torch.probe import PrivateApi

PIN_MEMORY = PrivateApi(
    "Pinning batches that are collated again", "torch.utils.data._utils.pin_memory:pin_memory"
)
LOADER_STATE = PrivateApi(
    "Copying a DataLoader with its class and attributes",
    probe=lambda: DataLoader(torch.utils.data.TensorDataset())._iterator,
)

_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


def pin_memory(batch: Any) -> Any:
    """Pin a batch as a `DataLoader` does. Without the private function it stays in pageable memory."""
    if not PIN_MEMORY.is_available:
        return batch
    return importlib.import_module("torch.utils.data._utils.pin_memory").pin_memory(batch)


def copy_loader(
    loader: DataLoader,
    *,
    batch_sampler: Iterable[Any],
    collate_fn: Callable[[Any], Any],
    generator: torch.Generator | None,
) -> DataLoader:
    """A loader like this one but for the given options, with workers of its own, that delivers in order."""
    changes: dict[str, Any] = {
        "batch_sampler": batch_sampler,
        "collate_fn": collate_fn,
        "generator": generator,
        "in_order": True,
    }
    if not LOADER_STATE.is_available:
        return DataLoader(loader.dataset, **{name: getattr(loader, name) for name in _OPTIONS}, **changes)
    copied = copy.copy(loader)
    vars(copied).update(changes, _iterator=None)  # Past `__setattr__`, which refuses a new sampler.
    return copied
