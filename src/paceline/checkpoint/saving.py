"""`paceline.save`."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paceline.checkpoint import folders, manifest, parts
from paceline.checkpoint.manifest import Section
from paceline.checkpoint.objects import form_of, has_state, is_per_rank, state_of
from paceline.checkpoint.parts import Blob, Part
from paceline.checkpoint.together import Call
from paceline.checkpoint.trees import Encoder
from paceline.streams import STREAMS

_SHARE_BYTES = 8 << 20  # Less is not worth a file of its own.


def save(path: str | os.PathLike[str], **objects: Any) -> None:
    """Called by all ranks: write objects with a `state_dict`, plain values and the random streams.

    What rank 0 passes is stored, but for objects whose `state_is_per_rank`. On return the checkpoint is on
    the disk. If the call fails or the job is killed, `path` holds the earlier one or this one, whole.
    """
    call = Call("save", path, objects)
    with contextlib.ExitStack() as stack:
        writer = _Writer(call, stack)
        call.together(lambda: writer.encode(objects))
        folder, generation, sharers = call.together(writer.begin)[0]
        written = call.together(lambda: writer.write(Path(folder), generation, sharers))
        call.together(lambda: writer.commit(written))


class _Writer:
    """One rank's part in a save. The ranks share the writing of what is common; rank 0 does the rest."""

    def __init__(self, call: Call, stack: contextlib.ExitStack) -> None:
        self._call, self._stack, self._rank = call, stack, call.group.rank

    def encode(self, objects: Mapping[str, Any]) -> None:
        streams = STREAMS.snapshot()
        common = {name: objects[name] for name in sorted(objects) if not is_per_rank(objects[name])}
        own = {name: each for name, each in objects.items() if name not in common}
        self._common, self._common_blobs = _section(common, {})
        self._own, self._own_blobs = _section(own, {"streams": streams})

    def begin(self) -> tuple[str, str, int] | None:
        if self._rank:
            return None
        self._draft = self._stack.enter_context(folders.drafting(self._call.path))
        sharers = min(self._call.group.size, 1 + _size(self._common_blobs) // _SHARE_BYTES)
        return str(self._draft.folder), self._draft.generation, sharers

    def write(self, folder: Path, generation: str, sharers: int) -> tuple[Part | None, Section]:
        def write_part(label: str, blobs: Mapping[str, Blob]) -> Part:
            return parts.write(
                folder / manifest.file_name(generation, f"{label}-{self._rank}.safetensors"), blobs
            )

        self._shares = _shares(self._common_blobs, sharers)
        share = write_part("common", self._shares[self._rank]) if self._rank < sharers else None
        self._own["parts"].append(write_part("rank", self._own_blobs))
        return share, self._own

    def commit(self, written: list[Any]) -> None:
        if self._rank:
            return
        folder = self._draft.folder
        for rank, blobs in enumerate(self._shares):
            part = written[rank][0]
            if rank and part["xxh3_64"] != parts.checksum(blobs):  # That rank's values are not rank 0's.
                part = parts.write(folder / part["name"], blobs)
            self._common["parts"].append(part)
        ranks = [section for _, section in written]
        for section in (self._common, *ranks):
            for part in section["parts"]:
                (folder / part["name"]).stat()  # A rank on another host may have written to another disk.
        self._draft.commit(
            manifest.render({"generation": self._draft.generation, "common": self._common, "ranks": ranks})
        )


def _section(named: Mapping[str, Any], extras: Mapping[str, Any]) -> tuple[Section, dict[str, Blob]]:
    encoder = Encoder()
    section: Section = {"parts": [], "objects": {}, "values": {}}
    for name, value in (*named.items(), *extras.items()):
        if has_state(value):
            section["objects"][name] = {
                "state": encoder.encode(state_of(value), name),
                "form": form_of(value),
            }
        else:
            section["values"][name] = encoder.encode(value, name)
    return section, encoder.blobs


def _size(blobs: Mapping[str, Blob]) -> int:
    return sum(blob.nbytes for blob in blobs.values())


def _shares(blobs: Mapping[str, Blob], count: int) -> list[dict[str, Blob]]:
    """Runs of about equal bytes."""
    shares: list[dict[str, Blob]] = [{} for _ in range(count)]
    total, before = _size(blobs) + 1, 0
    for name, blob in blobs.items():
        shares[(before + blob.nbytes // 2) * count // total][name] = blob
        before += blob.nbytes
    return shares
