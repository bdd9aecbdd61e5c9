"""The manifest: the JSON file whose arrival makes a folder a checkpoint, and which lists its other files.

The keys of the `TypedDict`s here are stored, and cannot change.
"""

import errno
import json
import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

import msgspec
import xxhash

from paceline.errors import PacelineError
from paceline.fileio.damage import reporting_damage
from paceline.fileio.safetensors import compact_json

NAME = "paceline-manifest.json"
FORMAT = "paceline-checkpoint"
VERSION = 2
MAX_BYTES = 64 << 20

_SAVED_FILE = re.compile(r"paceline-(?P<generation>[0-9a-f]{16})-[a-z0-9-]+\.(safetensors|pending)")


class FileEntry(TypedDict):
    """One safetensors file of the checkpoint, with its size and checksum."""

    name: str
    bytes: int
    xxh3_64: str


class PieceFileEntry(FileEntry):
    """A file of streamed objects' pieces."""

    pieces: dict[str, int]  # How many it holds of each object, by label.


class ObjectEntry(TypedDict):
    """An object with a state dict."""

    state: Any  # The encoded state dict.
    form: NotRequired[list[str]]  # What `objects.structure_of` gave.


class ManifestSection(TypedDict):
    """The encoded objects and plain values that are common to all ranks, or that are one rank's own."""

    parts: list[FileEntry]  # The files that hold their tensors.
    objects: dict[str, ObjectEntry]
    values: dict[str, Any]
    streamed: NotRequired[dict[str, Any]]  # By label: the outlines, or in a rank's section its own states.


class StreamedIndex(TypedDict):
    """Where the streamed objects are. Each is stored once, under a label such as `model.users`."""

    labels: dict[str, dict[str, str]]  # By the name that was passed, then by the path in that module.
    parts: list[PieceFileEntry]


class Manifest(TypedDict):
    """All that a manifest says of its checkpoint."""

    generation: str  # In the name of each file of this save, and of no other save's.
    common: ManifestSection
    ranks: Annotated[list[ManifestSection], msgspec.Meta(min_length=1)]
    streaming: NotRequired[StreamedIndex]


def listed_files(contents: Manifest) -> list[FileEntry]:
    """Every file of the checkpoint but the manifest."""
    sections = [contents["common"], *contents["ranks"]]
    tensor_files = [entry for section in sections for entry in section["parts"]]
    return [*tensor_files, *streamed_index(contents)["parts"]]


def streamed_index(contents: Manifest) -> StreamedIndex:
    """The index of streamed objects, which is empty if there are none."""
    return contents.get("streaming") or StreamedIndex(labels={}, parts=[])


def file_name(generation: str, ending: str) -> str:
    """The name of a file of the save `generation`."""
    return f"paceline-{generation}-{ending}"


def generation_of(name: str) -> str | None:
    """The save that wrote a file of this name, or None for anyone else's file."""
    match = _SAVED_FILE.fullmatch(name)
    return match["generation"] if match else None


def render(contents: Manifest) -> bytes:
    """The manifest's text, with the oldest version that can hold it, so that older releases may open it."""
    version = 2 if "streaming" in contents else 1
    body = compact_json(contents).encode()
    head = compact_json({"format": FORMAT, "version": version, "xxh3_64": xxhash.xxh3_64_hexdigest(body)})
    text = b'%s,"contents":%s}\n' % (head.removesuffix("}").encode(), body)
    if len(text) > MAX_BYTES:
        raise ValueError(
            f"The manifest would take {len(text)} bytes, and the limit is {MAX_BYTES}. "
            "Pass long lists as tensors or arrays, and long texts as bytes."
        )
    return text


def read(folder: Path) -> Manifest:
    """Read and verify the manifest in `folder`.

    Raises:
        FileNotFoundError: There is none.
        PacelineError: It is damaged, or of a newer version.
    """
    path = folder / NAME
    if not path.is_file():
        raise FileNotFoundError(errno.ENOENT, f"Not a checkpoint, since it has no {NAME}", str(folder))
    with reporting_corruption(folder):
        document = _read_json(path)
        if document["format"] != FORMAT:
            raise ValueError(f"{NAME} names the format {document['format']!r}")
        if document["version"] not in range(1, VERSION + 1):
            raise PacelineError(
                f"The checkpoint {folder} has format version {document['version']!r}, and this release reads "
                f"versions 1 to {VERSION}. Upgrade Paceline."
            )
        if xxhash.xxh3_64_hexdigest(compact_json(document["contents"]).encode()) != document["xxh3_64"]:
            raise ValueError(f"{NAME} does not match its checksum")
        contents = msgspec.convert(document["contents"], Manifest)
        for entry in listed_files(contents):
            if generation_of(entry["name"]) != contents["generation"]:
                raise ValueError(f"{NAME} lists {entry['name']!r}, which is not a file of this checkpoint")
        return contents


def reporting_corruption(folder: Path, subject: str = NAME) -> AbstractContextManager[None]:
    """Around code that interprets the checkpoint in `folder`: its failures become a `PacelineError`."""
    return reporting_damage(f"The checkpoint {folder} is corrupt", subject)


def _read_json(path: Path) -> Any:
    size = path.stat().st_size
    if size > MAX_BYTES:
        raise ValueError(f"{NAME} has {size} bytes, and the limit is {MAX_BYTES}")
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{NAME} is not whole JSON ({error})") from None
