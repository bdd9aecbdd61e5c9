"""The parts of `DataLoader` that are not public: pinning, copying a loader, and its iterator's state."""

import contextlib
import copy
import importlib
from collections.abc import Callable, Iterable, Iterator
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


def copy_for_trial(loader: DataLoader, batches: list[list[int]]) -> DataLoader:
    """A loader of this one's class that loads these batches in this process. It needs `LOADER_STATE`."""
    copied = copy_loader(loader, batch_sampler=batches, collate_fn=loader.collate_fn, generator=None)
    vars(copied).update(num_workers=0, timeout=0, persistent_workers=False, pin_memory=False)
    return copied


@contextlib.contextmanager
def replaced(loader: DataLoader, **changes: Any) -> Iterator[None]:
    """Give a loader other options for a moment, past the `__setattr__` that refuses a new sampler."""
    saved = {name: getattr(loader, name) for name in changes}
    vars(loader).update(changes)
    try:
        yield
    finally:
        vars(loader).update(saved)


def reused_sampler(loader: DataLoader) -> Any:
    """The batch sampler of the iterator that the loader has kept for its next pass, or None without one."""
    is_reused = loader.persistent_workers or getattr(loader, "_initial_iter_for_state_dict", False)
    return getattr(loader._iterator, "_index_sampler", None) if is_reused else None


def batches_in_flight(iterator: Any) -> int | None:
    """How many batches a loader's iterator has asked its workers for and not delivered.

    None if it is not a loader's own iterator.
    """
    if not hasattr(iterator, "_index_sampler"):
        return None
    return getattr(iterator, "_send_idx", 0) - getattr(iterator, "_rcvd_idx", 0)
