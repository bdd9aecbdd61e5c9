"""A checkpoint's files of tensors: safetensors files whose sizes and checksums the manifest lists.

Here a `ValueError` says how a file is damaged.
"""

import contextlib
import io
from collections.abc import Mapping
from pathlib import Path

import xxhash
from torch import Tensor

from paceline.checkpoint.storage.manifest import FileEntry
from paceline.fileio import safetensors
from paceline.fileio.checksummed import ChecksummedFile, create_synced
from paceline.fileio.safetensors import Blob, SafetensorsReader


def write(
    files: Mapping[Path, Mapping[str, Blob]], deferred_syncs: contextlib.ExitStack | None = None
) -> list[FileEntry]:
    """Write files, and wait until they are on the disk, which works on one while the next is written.

    With `deferred_syncs`, the wait comes when that stack closes.
    """
    with contextlib.ExitStack() as syncs:
        outputs = [syncs.enter_context(create_synced(path)) for path in files]
        for output, blobs in zip(outputs, files.values(), strict=True):
            output.write(safetensors.serialize(blobs))
            output.flush()
        if deferred_syncs:
            deferred_syncs.push(syncs.pop_all())
    return [entry_for(output) for output in outputs]


def read(folder: Path, entry: FileEntry) -> dict[str, Tensor]:
    """Verify a file, and return its tensors as views of its mapping."""
    with open_listed(folder, entry) as file:
        mapping = safetensors.map_file(file)
        require_checksum(entry, xxhash.xxh3_64_hexdigest(mapping))
        return SafetensorsReader(file, entry["name"]).map_tensors(mapping)


def entry_for(output: ChecksummedFile) -> FileEntry:
    """What the manifest lists for a file that is complete."""
    return {"name": output.name, "bytes": output.size, "xxh3_64": output.checksum}


def open_listed(folder: Path, entry: FileEntry) -> io.BufferedReader:
    """Open a file of the checkpoint, which must have the size that the manifest lists."""
    name = entry["name"]
    path = folder / name
    if not path.is_file():
        raise ValueError(f"{name} is missing")
    size = path.stat().st_size
    if size != entry["bytes"]:
        change = "is truncated" if size < entry["bytes"] else "has grown"
        raise ValueError(f"{name} {change}: it has {size} bytes, not {entry['bytes']}")
    return open(path, "rb")


def require_checksum(entry: FileEntry, checksum: str) -> None:
    """Raise unless `checksum` is the one that the manifest lists."""
    if checksum != entry["xxh3_64"]:
        raise ValueError(f"{entry['name']} does not match its checksum")
