"""The JSON file whose arrival makes a folder a checkpoint, and the names of the files that it lists."""

import contextlib
import errno
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

import msgspec
import xxhash

from paceline.checkpoint.storage.tensor_files import Part, PiecePart, compact
from paceline.errors import PacelineError

NAME = "paceline-manifest.json"
FORMAT, VERSION = "paceline-checkpoint", 2
MAX_BYTES = 64 << 20

_SAVED_FILE = re.compile(r"paceline-([0-9a-f]{16})-[a-z0-9-]+\.(safetensors|pending)")


class Object(TypedDict):
    state: Any
    form: NotRequired[list[str]]


class Section(TypedDict):
    """Objects and plain values, and the parts that hold their tensors."""

    parts: list[Part]
    objects: dict[str, Object]
    values: dict[str, Any]
    streamed: NotRequired[dict[str, Any]]  # By label: the outlines, or in a rank's section its own states.


class Streaming(TypedDict):
    """Streamed objects go by labels, such as `model.users`. Their small states lie in the sections."""

    labels: dict[str, dict[str, str]]  # By the name that was passed, then by the path in that module.
    parts: list[PiecePart]


class Contents(TypedDict):
    generation: str  # In the name of each file of this save, and of no other save's.
    common: Section
    ranks: Annotated[list[Section], msgspec.Meta(min_length=1)]
    streaming: NotRequired[Streaming]


def files(contents: Contents) -> list[Part]:
    holders: list[Any] = [contents["common"], *contents["ranks"], streaming_of(contents)]
    return [part for holder in holders for part in holder["parts"]]


def streaming_of(contents: Contents) -> Streaming:
    return contents.get("streaming") or Streaming(labels={}, parts=[])


def file_name(generation: str, ending: str) -> str:
    return f"paceline-{generation}-{ending}"


def generation_of(name: str) -> str | None:
    """The save that wrote a file of this name; None for anyone else's file."""
    match = _SAVED_FILE.fullmatch(name)
    return match[1] if match else None


def render(contents: Contents) -> bytes:
    """Under the oldest version that can hold these contents, so that older releases open what they can."""
    body, version = compact(contents).encode(), 2 if "streaming" in contents else 1
    head = compact({"format": FORMAT, "version": version, "xxh3_64": xxhash.xxh3_64_hexdigest(body)}).encode()
    text = b'%s,"contents":%s}\n' % (head[:-1], body)
    if len(text) > MAX_BYTES:
        raise ValueError(
            f"The manifest would take {len(text)} bytes, and the limit is {MAX_BYTES}. "
            "Pass long lists as tensors or arrays, and long texts as bytes."
        )
    return text


def read(folder: Path) -> Contents:
    if not (folder / NAME).is_file():
        raise FileNotFoundError(errno.ENOENT, f"Not a checkpoint, since it has no {NAME}", str(folder))
    with refusing_damage(folder):
        if (size := (folder / NAME).stat().st_size) > MAX_BYTES:
            raise ValueError(f"{NAME} has {size} bytes, and the limit is {MAX_BYTES}")
        try:
            manifest = json.loads((folder / NAME).read_bytes())
        except ValueError as error:
            raise ValueError(f"{NAME} is not whole JSON ({error})") from None
        if manifest["format"] != FORMAT:
            raise ValueError(f"{NAME} names the format {manifest['format']!r}")
        if manifest["version"] not in range(1, VERSION + 1):
            raise PacelineError(
                f"The checkpoint {folder} has format version {manifest['version']!r}, and this release reads "
                f"versions 1 to {VERSION}. Upgrade Paceline."
            )
        if xxhash.xxh3_64_hexdigest(compact(manifest["contents"]).encode()) != manifest["xxh3_64"]:
            raise ValueError(f"{NAME} does not match its checksum")
        contents = msgspec.convert(manifest["contents"], Contents)
        for part in files(contents):
            if generation_of(part["name"]) != contents["generation"]:
                raise ValueError(f"{NAME} lists {part['name']!r}, which is not a file of this checkpoint")
        return contents


@contextlib.contextmanager
def refusing_damage(folder: Path, what: str = NAME) -> Iterator[None]:
    """Around code that interprets stored data: whatever trips it is the checkpoint's fault."""
    try:
        yield
    except (PacelineError, OSError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).rstrip(".") if type(error) is ValueError else f"{what} is malformed ({error!r})"
        raise PacelineError(f"The checkpoint {folder} is corrupt: {cause}.") from error
