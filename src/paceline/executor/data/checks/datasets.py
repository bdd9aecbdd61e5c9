"""Checks that all ranks have the same map-style data set, since each loads only its share of the indices."""

import contextlib
import socket
import weakref
import zlib
from typing import Any

import numpy as np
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
    hashes = gather_json(group, {index: digests.digest(sample) for index, sample in load(dataset, indices)})
    if hashes.count(hashes[0]) < group.size:
        _require_same_samples(
            dataset, sorted({*indices, *_spread_indices(dataset, _SAMPLES_AT_FIRST)}), group
        )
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


def _require_same_samples(dataset: Any, indices: list[int], group: Group) -> None:
    loadings: dict[int, list[digests.Excerpts]] = {index: [] for index in indices}
    for index, sample in load(dataset, indices * _REPEATS):
        loadings[index].append(digests.excerpts(sample, ""))
    own_random = [path for each in loadings.values() if each for path in digests.differing_paths(each)]
    own = [each[0] if each else {} for each in loadings.values()]
    samples, random_paths = zip(*gather_json(group, [own, own_random]), strict=True)
    is_random = set().union(*random_paths)
    for index, by_rank in zip(indices, zip(*samples, strict=True), strict=True):
        if not all(by_rank):  # A rank could not load it.
            continue
        for path in digests.differing_paths(by_rank):
            if path not in is_random:
                views = [digests.show(each.get(path)) for each in by_rank]
                raise _mismatch(f"The data set's sample [{index}]{path}", group, views)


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
