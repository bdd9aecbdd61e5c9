"""Gives a sample the same augmentation whichever rank or worker loads it, by seeding from its index."""

import functools
from collections.abc import Callable
from typing import Any

from paceline._torch.training.fetcher import wrap_fetchers
from paceline.check.records import DrawRecord
from paceline.util.callsite import SourceLine
from paceline.util.generators import RngState, seed_from_text


def install(write: Callable[[object], None]) -> None:
    """From now on, every `DataLoader` over a map-style data set loads so. `write` stores a record."""
    wrap_fetchers(
        lambda dataset, collate: (_SeededDataset(dataset), functools.partial(_collate, write, collate))
    )


class _SeededDataset:
    """A data set whose samples draw from streams of their own, and leave the installed ones as they were."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        return _seeded(self._dataset.__getitem__, [index])[0]

    def __getitems__(self, indices: list[Any]) -> Any:
        load = getattr(self._dataset, "__getitems__", None)
        if not load:
            return _seeded(self._dataset.__getitem__, indices)
        before = RngState.capture()
        batch = load(indices)
        if RngState.capture().digest() == before.digest():
            return batch
        before.install()
        if type(batch) is not list or len(batch) != len(indices):  # It is collated already.
            return batch
        return _seeded(lambda index: load([index])[0], indices)


def _seeded(load: Callable[[Any], Any], indices: list[Any]) -> list[Any]:
    before = RngState.capture()
    samples = []
    try:
        for index in indices:
            seed_from_text(str(index))
            samples.append(load(index))
    finally:
        before.install()
    return samples


def _collate(write: Callable[[object], None], collate: Callable[[Any], Any], samples: Any) -> Any:
    """A collate function's draws cannot be told apart by sample. They are only kept from later shuffles."""
    before = RngState.capture()
    batch = collate(samples)
    if RngState.capture().digest() != before.digest():
        before.install()
        write(DrawRecord(f"the collate function {_describe(collate)}", None))
    return batch


def _describe(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return f"at {SourceLine(code.co_filename, code.co_firstlineno)}" if code else type(function).__name__
