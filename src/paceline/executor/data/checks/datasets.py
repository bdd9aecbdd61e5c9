"""Checks that all ranks have the same map-style data set, since each loads only its share of the indices."""

import contextlib
import multiprocessing
import socket
import weakref
import zlib
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from paceline.collectives.group import Group
from paceline.collectives.objects import gather_json
from paceline.errors import MismatchError
from paceline.executor.data import digests
from paceline.executor.data.by_length.rollback import rolled_back
from paceline.executor.data.checks.fingerprint import fingerprint
from paceline.util.callsite import caller
from paceline.util.generators import seed_from_text

_SAMPLES_AT_FIRST = 8
_SAMPLES_LATER = 2  # Enough to see a new shuffle.
_REPEATS = 4  # Of loading, to tell random augmentation from other samples.

_compared: "weakref.WeakSet[DataLoader]" = weakref.WeakSet()


def require_same(loader: DataLoader, group: Group) -> None:
    """Compare the data set's length, its subsets' indices and its contents. Called by all ranks.

    A few samples are loaded for that, unless equal fingerprints on one host make it needless.

    Raises:
        MismatchError: They differ, other than in fields that differ from one loading to the next.
    """
    dataset = loader.dataset
    own = [_describe(dataset), fingerprint(dataset), socket.gethostname()]
    descriptions, fingerprints, hosts = zip(*gather_json(group, own), strict=True)
    if len(set(descriptions)) > 1:
        raise _mismatch("The data set", group, list(descriptions))
    is_on_one_host = len(set(hosts)) == 1  # Elsewhere, files of the same names may differ.
    if None not in fingerprints and len(set(fingerprints)) == 1 and is_on_one_host:
        return
    indices = _spread_indices(dataset, _SAMPLES_LATER if loader in _compared else _SAMPLES_AT_FIRST)
    _require_same_samples(loader, indices, group)
    _compared.add(loader)


def load(dataset: Any, indices: list[int]) -> list[tuple[int, Any]]:
    """Those of these samples that can be loaded, each with its index.

    Random augmentation draws from fixed streams. They and the data set's attributes are restored afterwards.
    """
    loaded = []
    with rolled_back(getattr(dataset, "__getitem__", dataset)):
        seed_from_text("samples")
        for index in indices:
            with contextlib.suppress(Exception):  # It may take other keys, or load only in a worker.
                loaded.append((index, dataset[index]))
    return loaded


def _require_same_samples(loader: DataLoader, indices: list[int], group: Group) -> None:
    first = _excerpts(loader, indices)
    samples = gather_json(group, [first[index][0] if index in first else None for index in indices])
    differences = [
        (index, path, by_rank)
        for index, by_rank in zip(indices, zip(*samples, strict=True), strict=True)
        if all(by_rank)  # Else a rank could not load it.
        for path in digests.differing_paths(by_rank)
    ]
    if not differences:
        return
    # These loadings follow every rank's first, so even a timestamp in seconds has changed on some rank.
    spread = sorted({*indices, *_spread_indices(loader.dataset, _SAMPLES_AT_FIRST)})
    again = _excerpts(loader, spread * _REPEATS)
    changed = [digests.differing_paths(first.get(index, []) + each) for index, each in again.items()]
    random_paths = set().union(*gather_json(group, [path for paths in changed for path in paths]))
    for index, path, by_rank in differences:
        if path not in random_paths:
            views = [digests.show(each.get(path)) for each in by_rank]
            raise _mismatch(f"The data set's sample [{index}]{path}", group, views)


def _excerpts(loader: DataLoader, indices: list[int]) -> dict[int, list[digests.Excerpts]]:
    """Excerpts of each loading of these samples.

    If the loader forks workers, they are loaded in one. The workers would inherit any file that the data set
    opened here, and so share its position, and some decoders hang after a fork once they have been used.
    """

    def take(_: object = None) -> dict[int, list[digests.Excerpts]]:
        loadings: dict[int, list[digests.Excerpts]] = {}
        for index, sample in load(loader.dataset, indices):
            loadings.setdefault(index, []).append(digests.excerpts(sample, ""))
        return loadings

    context: Any = loader.multiprocessing_context or multiprocessing
    if not loader.num_workers or context.get_start_method() != "fork":
        return take()
    one_call: Any = [None]
    options: dict[str, Any] = {"multiprocessing_context": "fork", "generator": torch.Generator()}
    (loadings,) = DataLoader(one_call, batch_size=None, num_workers=1, collate_fn=take, **options)
    return loadings


def _spread_indices(dataset: Any, count: int) -> list[int]:
    """Indices from all parts of a data set. Splits that keep the samples' order differ least at the ends."""
    length = len(dataset) if hasattr(dataset, "__len__") else 0
    return sorted({(2 * part + 1) * length // (2 * count) for part in range(count)}) if length else []


def _describe(dataset: Any) -> str:
    if isinstance(dataset, Subset):
        indices = zlib.crc32(np.asarray(dataset.indices).tobytes())
        return f"{len(dataset)} samples (indices {indices:08x}) of {_describe(dataset.dataset)}"
    if isinstance(dataset, ConcatDataset):
        return f"({' + '.join(map(_describe, dataset.datasets))})"
    return f"{len(dataset)} samples" if hasattr(dataset, "__len__") else "samples"


def _mismatch(subject: str, group: Group, views: list[str]) -> MismatchError:
    advice = (
        f"The loop at {caller()} loads each sample on one rank, so every rank must build the same data set. "
        "Seed whatever splits, shuffles or generates it, and sort what comes from a set or a folder. If each "
        "rank has its own part of the data, pass sharded=True."
    )
    return MismatchError.between(subject, dict(zip(group.global_ranks, views, strict=True)), advice)
