"""Shares of ready-made batches, as of a list or a stream: every rank makes each batch, and keeps its part."""

import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from paceline.collectives.group import Group
from paceline.collectives.objects import IntAllGather, gather_json
from paceline.errors import MismatchError, PacelineError
from paceline.executor.data import digests, split_batch
from paceline.executor.data.share import Share, ZippedShare
from paceline.executor.data.split_batch import UnsplittableError
from paceline.rng import STREAMS
from paceline.util.callsite import caller

_END: Any = object()
_NO_BATCH = -1  # In place of a digest, which is not negative.


class ReadyMadeShares:
    """One loop's shares of an iterable's batches, which are drawn from the common random streams.

    Args:
        dim: The sample axis.
    """

    def __init__(self, data: Iterable[Any], group: Group, dim: int) -> None:
        self._data = data
        self._group = group
        self._dim = dim
        self._listed = data if isinstance(data, list | tuple) else None
        self._digests = IntAllGather(group, "the next batch")
        self._is_zipped = False  # Whether the members of a `zip` have differed in size, and are split apart.
        self._is_per_sample: dict[str, bool] = {}  # Of each list of plain values so far, by its path.

    def shares(self, batches: Iterator[Any], compared: int = sys.maxsize) -> Iterator[Share | ZippedShare]:
        """The shares of an iterator of the data. Ranks compare so many batches, and wait for each other then.

        Raises:
            MismatchError: The ranks' batches differ.
            UnsplittableError: A batch has no one sample axis.
        """
        drawing = STREAMS.common if self._listed is None else contextlib.nullcontext
        for index in itertools.count():
            with drawing():
                batch = next(batches, _END)
            sizes = () if batch is _END else self._sizes(batch)
            if index < compared:
                self._require_same(index, batch, sizes)
            if batch is _END:
                return
            yield self._share(batch, sizes[0]) if len(sizes) == 1 else self._zipped_share(batch, sizes)

    def compare_list(self) -> None:
        """Compare all of a list's batches at once, so that `shares` needs no other rank."""
        assert self._listed is not None
        own = [_digest(batch, self._sizes(batch)) for batch in self._listed]
        by_rank = gather_json(self._group, own)
        for index, column in enumerate(itertools.zip_longest(*by_rank)):
            if len(set(column)) > 1:
                batch = self._listed[index] if index < len(own) else _END
                self._require_same(index, batch, () if batch is _END else self._sizes(batch))

    def _sizes(self, batch: Any) -> tuple[int, ...]:
        """A batch's number of samples, or that of each member of a `zip` if they differ."""
        try:
            if not self._is_zipped:
                try:
                    return (split_batch.count_samples(batch, self._dim),)
                except UnsplittableError:
                    if not isinstance(self._data, zip) or sum(map(split_batch.has_samples, batch)) < 2:
                        raise
            self._is_zipped = True
            return tuple(
                split_batch.count_samples(member, self._dim) if split_batch.has_samples(member) else 0
                for member in batch
            )
        except UnsplittableError as error:
            raise error.explained() from None

    def _share(self, batch: Any, samples: int, member: int | None = None) -> Share:
        split = split_batch.split(samples, self._group.rank, self._group.size)
        whole = self._whole_lists(batch, samples, member)
        return Share(split_batch.take(batch, samples, split.part, self._dim, whole), split.context())

    def _zipped_share(self, batch: tuple[Any, ...], sizes: tuple[int, ...]) -> ZippedShare:
        members = {index: self._share(batch[index], size, index) for index, size in enumerate(sizes) if size}
        own = tuple(members[index].batch if index in members else item for index, item in enumerate(batch))
        return ZippedShare(own, list(members.values()))

    def _whole_lists(self, batch: Any, samples: int, member: int | None) -> list[str]:
        """The lists that belong to the whole batch, though they may be as long as it by chance.

        A list has a value for each sample only if it is as long as every batch that is known.
        """
        whole = []
        for path, length in split_batch.list_lengths(batch).items():
            key = path if member is None else path.replace("batch", f"batch[{member}]", 1)
            if key not in self._is_per_sample:
                self._is_per_sample[key] = length == samples and self._fits_last_batch(path)
            if not self._is_per_sample[key]:
                whole.append(path)
            elif length != samples:
                raise PacelineError(
                    f"In the loop at {caller()}, {key} has {length} values for {samples} samples, but was "
                    "split with earlier batches, which were as long as it. If it belongs to the whole batch, "
                    "keep it outside the batches, or put its values in a dict."
                )
        return whole

    def _fits_last_batch(self, path: str) -> bool:
        """False if the data is a list, and this field is not as long as its last batch."""
        if not self._listed:
            return True
        (samples,) = self._sizes(self._listed[-1])
        return split_batch.list_lengths(self._listed[-1]).get(path, samples) == samples

    def _require_same(self, index: int, batch: Any, sizes: tuple[int, ...]) -> None:
        found = self._digests.exchange(_NO_BATCH if batch is _END else _digest(batch, sizes))
        if found.count(found[0]) == len(found):
            return
        size = f"a batch of {' and '.join(map(str, sizes))}" if sizes else "no more batches"
        own = digests.excerpts(batch, "batch") if sizes else {}
        all_sizes, excerpts = zip(*gather_json(self._group, [size, own]), strict=True)
        if len(set(all_sizes)) > 1:
            raise self._mismatch("The data", all_sizes)
        for path in digests.differing_paths(excerpts):
            views = [digests.show(each.get(path)) for each in excerpts]
            raise self._mismatch(f"In batch {index}, {path}", views)

    def _mismatch(self, subject: str, views: Iterable[str]) -> MismatchError:
        advice = (
            f"The loop at {caller()} keeps a part of each batch on each rank, so every rank must make the "
            "same batches. If the data shuffles or draws with a generator of its own, seed that. Leave out "
            "fields such as timestamps. If it takes a part by rank, turn that off, or pass sharded=True: its "
            "batch size is then that of one rank."
        )
        return MismatchError.between(subject, dict(zip(self._group.global_ranks, views, strict=True)), advice)


def _digest(batch: Any, sizes: tuple[int, ...]) -> int:
    return (digests.digest(batch) >> 2) + sum(sizes)
