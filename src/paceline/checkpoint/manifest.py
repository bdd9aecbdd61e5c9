"""The JSON file whose arrival makes a folder a checkpoint, and the names of the files that it lists."""

import contextlib
import errno
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

import xxhash

from paceline.checkpoint.parts import Part
from paceline.errors import PacelineError

NAME = "paceline-manifest.json"
FORMAT, VERSION = "paceline-checkpoint", 1
MOST_BYTES = 64 << 20

_SAVED_FILE = re.compile(r"paceline-([0-9a-f]{16})-[a-z0-9-]+\.(safetensors|pending)")


class Section(TypedDict):
    """Objects and plain values, and the parts that hold their tensors."""

    parts: list[Part]
    objects: dict[str, Any]
    values: dict[str, Any]


class Contents(TypedDict):
    generation: str  # In the name of each file of this save, and of no other save's.
    common: Section
    ranks: list[Section]


def file_name(generation: str, ending: str) -> str:
    return f"paceline-{generation}-{ending}"


def generation_of(name: str) -> str | None:
    """The save that wrote a file of this name; None for anyone else's file."""
    match = _SAVED_FILE.fullmatch(name)
    return match[1] if match else None


def render(contents: Contents) -> bytes:
    body = _compact(contents)
    head = _compact({"format": FORMAT, "version": VERSION, "xxh3_64": xxhash.xxh3_64_hexdigest(body)})
    text = b'%s,"contents":%s}\n' % (head[:-1], body)
    if len(text) > MOST_BYTES:
        raise ValueError(
            f"The manifest would take {len(text)} bytes, and the limit is {MOST_BYTES}. "
            "Pass long lists as tensors or arrays, and long texts as bytes."
        )
    return text


def read(folder: Path) -> Contents:
    if not (folder / NAME).is_file():
        raise FileNotFoundError(errno.ENOENT, f"Not a checkpoint, since it has no {NAME}", str(folder))
    with refusing_damage(folder):
        if (size := (folder / NAME).stat().st_size) > MOST_BYTES:
            raise ValueError(f"{NAME} has {size} bytes, and the limit is {MOST_BYTES}")
        try:
            manifest = json.loads((folder / NAME).read_bytes())
        except ValueError as error:
            raise ValueError(f"{NAME} is not whole JSON ({error})") from None
        if manifest["format"] != FORMAT:
            raise ValueError(f"{NAME} names the format {manifest['format']!r}")
        if manifest["version"] != VERSION:
            raise PacelineError(
                f"The checkpoint {folder} has format version {manifest['version']!r}, and this release reads "
                f"version {VERSION}. Upgrade Paceline."
            )
        contents: Contents = manifest["contents"]
        if xxhash.xxh3_64_hexdigest(_compact(contents)) != manifest["xxh3_64"]:
            raise ValueError(f"{NAME} does not match its checksum")
        for section in (contents["common"], *contents["ranks"]):
            for part in section["parts"]:
                if generation_of(part["name"]) != contents["generation"]:
                    raise ValueError(f"{NAME} lists {part['name']!r}, which is not a file of this checkpoint")
        return contents


@contextlib.contextmanager
def refusing_damage(folder: Path) -> Iterator[None]:
    """Around code that interprets stored data: whatever trips it is the checkpoint's fault."""
    try:
        yield
    except PacelineError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        cause = str(error) if type(error) is ValueError else f"{NAME} is malformed ({error!r})"
        raise PacelineError(f"The checkpoint {folder} is corrupt: {cause}.") from error


def _compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), check_circular=False).encode()
