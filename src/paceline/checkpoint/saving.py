"""`paceline.save`."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from paceline.checkpoint.collective_call import CheckpointCall
from paceline.checkpoint.objects import has_state_dict, is_per_rank, label_of, state_to_store, structure_of
from paceline.checkpoint.storage import folders, manifest, piece_files, tensor_files
from paceline.checkpoint.storage.encoding import TreeEncoder
from paceline.checkpoint.storage.manifest import FileEntry, Manifest, ManifestSection, PieceFileEntry
from paceline.checkpoint.streamed import Streamed, streaming
from paceline.fileio import safetensors
from paceline.fileio.safetensors import Blob
from paceline.rng import STREAMS

logger = logging.getLogger(__name__)

_MIN_SHARD_BYTES = 8 << 20  # Less is not worth a file of its own.


def save(path: str | os.PathLike[str], **objects: Any) -> None:
    """Write a checkpoint of objects, plain values and the random streams. All ranks must call it.

    What rank 0 passes is stored, except that an object whose `state_is_per_rank` is stored for every rank.
    On return the checkpoint is on the disk. If the call fails or the job is killed, `path` holds the earlier
    checkpoint or this one, whole. If it raises, it does so on every rank.

    Args:
        path: The checkpoint's folder, which all ranks must see. A checkpoint in it is replaced, and other
            files are left alone.
        **objects: By name: objects with a `state_dict`, stores, tables, and plain values such as numbers,
            tensors and containers of them.

    Raises:
        TypeError: A value cannot be stored. Nothing is pickled.
        ValueError: A value is nested too deeply, or the manifest would be too large.
        OSError: The disk is full or cannot be written, or `path` is a file.
        MismatchError: The ranks passed different paths, names or tables.
        PeerError: A rank or a server was lost.
    """
    call = CheckpointCall("save", path, objects)
    with call.gc_paused(), contextlib.ExitStack() as cleanup:
        writer = _CheckpointWriter(call)
        call.run_collectively(writer.encode, objects)
        destination = call.run_collectively(writer.begin, cleanup)[0]
        reports = call.run_collectively(writer.write, _Destination(*destination))
        call.run_collectively(writer.commit, [_WriteReport(*report) for report in reports])


class _Destination(NamedTuple):
    """Where the ranks write, as rank 0 decides."""

    folder: str
    generation: str
    shard_count: int  # This many ranks each write one shard of the common tensors.


class _WriteReport(NamedTuple):
    """What one rank wrote."""

    shard_files: list[FileEntry]  # One, or none.
    own_section: ManifestSection
    piece_files: list[PieceFileEntry]


class _CheckpointWriter:
    """One rank's work in a save. Its public methods are the stages, in order.

    Every rank writes its own state and its pieces of the streamed objects. The tensors that all ranks have
    in common are sharded among them, for speed. Rank 0 owns the folder and writes the manifest.
    """

    _transaction: folders.SaveTransaction  # On rank 0 only, from `begin` on.

    def __init__(self, call: CheckpointCall) -> None:
        self._call = call
        self._rank = call.group.rank
        self._streamed: dict[str, Streamed] = {}  # By label.
        self._labels: dict[str, dict[str, str]] = {name: {} for name in call.streamed}

    def encode(self, objects: Mapping[str, Any]) -> None:
        """Encode everything but the pieces, before anything on the disk changes."""
        states = STREAMS.snapshot()
        streams = {"streams": (states.common, states.own), "iteration": states.iteration}
        self._label_streamed()
        outlines = {label: each.state_outline() for label, each in self._streamed.items()}
        own_states = {label: each.own_state() for label, each in self._streamed.items()}
        common = {name: objects[name] for name in sorted(objects) if not is_per_rank(objects[name])}
        own = {name: each for name, each in objects.items() if name not in common}
        self._common_section, self._common_blobs = self._encode_section(common, {}, outlines)
        self._own_section, self._own_blobs = self._encode_section(own, streams, own_states)

    def begin(self, cleanup: contextlib.ExitStack) -> _Destination | None:
        """On rank 0: lock and prepare the folder, until `cleanup` closes."""
        if self._rank != 0:
            return None
        self._transaction = cleanup.enter_context(folders.save_transaction(self._call.path))
        shard_count = min(self._call.group.size, 1 + _total_bytes(self._common_blobs) // _MIN_SHARD_BYTES)
        return _Destination(str(self._transaction.folder), self._transaction.generation, shard_count)

    def write(self, destination: _Destination) -> _WriteReport:
        """Write this rank's files."""

        def path_of(kind: str, suffix: str = ".safetensors") -> Path:
            name = manifest.file_name(destination.generation, f"{kind}-{self._rank}{suffix}")
            return Path(destination.folder, name)

        self._shards = _split_evenly(self._common_blobs, destination.shard_count)
        files = {}
        if self._rank < destination.shard_count:
            files[path_of("common")] = self._shards[self._rank]
        files[path_of("rank")] = self._own_blobs
        deferred_syncs = self._transaction.deferred_syncs if self._rank == 0 else None
        *shard_files, own_file = tensor_files.write(files, deferred_syncs)
        self._own_section["parts"].append(own_file)
        pieces = piece_files.write(path_of("pieces", suffix=""), self._own_pieces())
        return _WriteReport(shard_files, self._own_section, pieces)

    def commit(self, reports: list[_WriteReport]) -> None:
        """On rank 0: write the manifest, which makes the files a checkpoint."""
        if self._rank != 0:
            return
        for rank in range(len(self._shards)):
            (entry,) = reports[rank].shard_files
            self._common_section["parts"].append(self._verified_shard(rank, entry))
        contents: Manifest = {
            "generation": self._transaction.generation,
            "common": self._common_section,
            "ranks": [report.own_section for report in reports],
        }
        if self._streamed:
            pieces = [entry for report in reports for entry in report.piece_files]
            contents["streaming"] = {"labels": self._labels, "parts": pieces}
        for entry in manifest.listed_files(contents):
            # A rank on another host may have written to another disk.
            (self._transaction.folder / entry["name"]).stat()
        self._transaction.commit(manifest.render(contents))
        logger.debug("Saved %s, generation %s.", self._call.path, self._transaction.generation)

    def _verified_shard(self, rank: int, entry: FileEntry) -> FileEntry:
        """The entry of a rank's shard. If that rank's values were not rank 0's, it is written again."""
        blobs = self._shards[rank]
        if rank != 0 and entry["xxh3_64"] != safetensors.checksum(blobs):
            logger.debug("Rank %d holds other values than rank 0, which rewrites %s.", rank, entry["name"])
            (entry,) = tensor_files.write({self._transaction.folder / entry["name"]: blobs})
        return entry

    def _label_streamed(self) -> None:
        """Label each streamed object. One that is held under several names is labelled by the first."""
        labels_by_id: dict[int, str] = {}
        for name, found in self._call.streamed.items():
            for path, each in found.items():
                label = labels_by_id.setdefault(id(each), label_of(name, path))
                self._labels[name][path] = label
                if self._streamed.setdefault(label, each) is not each:
                    raise ValueError(f"Two stores or tables would be saved as {label}. Rename one.")

    def _own_pieces(self) -> Iterator[tuple[str, Any]]:
        for label, each in self._streamed.items():
            writer_count = 1 if each.is_replicated else self._call.group.size
            if self._rank < writer_count:
                for piece in each.state_pieces(self._rank, writer_count):
                    yield label, piece

    def _encode_section(
        self, passed: Mapping[str, Any], extra_values: Mapping[str, Any], streamed_trees: Mapping[str, Any]
    ) -> tuple[ManifestSection, dict[str, Blob]]:
        encoder = TreeEncoder()
        section: ManifestSection = {"parts": [], "objects": {}, "values": {}}
        for name, value in passed.items():
            is_streaming = name in self._labels
            if is_streaming or has_state_dict(value):
                with streaming(is_streaming):  # A table that `find_streamed` cannot see must give its rows.
                    state = state_to_store(value)
                section["objects"][name] = {"state": encoder.encode(state, name), "form": structure_of(value)}
            else:
                section["values"][name] = encoder.encode(value, name)
        for name, value in extra_values.items():
            section["values"][name] = encoder.encode(value, name)
        if streamed_trees:
            section["streamed"] = {
                label: encoder.encode(tree, label) for label, tree in streamed_trees.items()
            }
        return section, encoder.blobs


def _total_bytes(blobs: Mapping[str, Blob]) -> int:
    return sum(blob.nbytes for blob in blobs.values())


def _split_evenly(blobs: Mapping[str, Blob], count: int) -> list[dict[str, Blob]]:
    """`count` consecutive runs of about equal bytes. A blob goes to the run in which its middle falls."""
    shards: list[dict[str, Blob]] = [{} for _ in range(count)]
    limit = _total_bytes(blobs) + 1
    offset = 0
    for name, blob in blobs.items():
        middle = offset + blob.nbytes // 2
        shards[middle * count // limit][name] = blob
        offset += blob.nbytes
    return shards
