"""`paceline.save`."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from paceline.checkpoint.collective_call import Call
from paceline.checkpoint.objects import form_of, has_state, is_per_rank, label_of, state_of
from paceline.checkpoint.storage import folders, manifest, piece_files, tensor_files
from paceline.checkpoint.storage.encoding import Encoder
from paceline.checkpoint.storage.manifest import Contents, Section
from paceline.checkpoint.storage.tensor_files import Blob, Part, PiecePart
from paceline.checkpoint.streamed import Streamed, streaming
from paceline.rng import STREAMS

_SHARE_BYTES = 8 << 20  # Less is not worth a file of its own.


def save(path: str | os.PathLike[str], **objects: Any) -> None:
    """Called by all ranks: write objects with a `state_dict`, plain values and the random streams.

    What rank 0 passes is stored, but for objects whose `state_is_per_rank`. On return the checkpoint is on
    the disk. If the call fails or the job is killed, `path` holds the earlier one or this one, whole.
    """
    call = Call("save", path, objects)
    with call.sparing_collections(), contextlib.ExitStack() as stack:
        writer = _Writer(call, stack)
        call.together(lambda: writer.encode(objects))
        folder, generation, sharers = call.together(writer.begin)[0]
        written = call.together(lambda: writer.write(Path(folder), generation, sharers))
        call.together(lambda: writer.commit(written))


class _Writer:
    """One rank's part in a save. The ranks share the writing of what is common; rank 0 does the rest."""

    def __init__(self, call: Call, stack: contextlib.ExitStack) -> None:
        self._call, self._stack, self._rank = call, stack, call.group.rank
        self._streamed: dict[str, Streamed] = {}
        self._labels: dict[str, dict[str, str]] = {name: {} for name in call.streamed}

    def encode(self, objects: Mapping[str, Any]) -> None:
        streams = STREAMS.snapshot()
        self._label_streamed()
        outlines = {label: each.state_outline() for label, each in self._streamed.items()}
        own_states = {label: each.own_state() for label, each in self._streamed.items()}
        common = {name: objects[name] for name in sorted(objects) if not is_per_rank(objects[name])}
        own = {name: each for name, each in objects.items() if name not in common}
        self._common, self._common_blobs = self._section(common, {}, outlines)
        self._own, self._own_blobs = self._section(own, {"streams": streams}, own_states)

    def begin(self) -> tuple[str, str, int] | None:
        if self._rank:
            return None
        self._draft = self._stack.enter_context(folders.drafting(self._call.path))
        sharers = min(self._call.group.size, 1 + _size(self._common_blobs) // _SHARE_BYTES)
        return str(self._draft.folder), self._draft.generation, sharers

    def write(
        self, folder: Path, generation: str, sharers: int
    ) -> tuple[list[Part], Section, list[PiecePart]]:
        def path(label: str, ending: str = ".safetensors") -> Path:
            return folder / manifest.file_name(generation, f"{label}-{self._rank}{ending}")

        self._shares = _shares(self._common_blobs, sharers)
        files = {path("common"): self._shares[self._rank]} if self._rank < sharers else {}
        later = None if self._rank else self._draft.unsynced
        *share, own = tensor_files.write(files | {path("rank"): self._own_blobs}, later)
        self._own["parts"].append(own)
        return share, self._own, piece_files.write(path("pieces", ""), self._pieces())

    def commit(self, written: list[Any]) -> None:
        if self._rank:
            return
        folder = self._draft.folder
        for rank, blobs in enumerate(self._shares):
            (part,) = written[rank][0]
            if rank and part["xxh3_64"] != tensor_files.checksum(
                blobs
            ):  # That rank's values are not rank 0's.
                (part,) = tensor_files.write({folder / part["name"]: blobs})
            self._common["parts"].append(part)
        ranks = [section for _, section, _ in written]
        contents: Contents = {"generation": self._draft.generation, "common": self._common, "ranks": ranks}
        if self._streamed:
            files = [part for _, _, each in written for part in each]
            contents["streaming"] = {"labels": self._labels, "parts": files}
        for part in manifest.files(contents):
            (folder / part["name"]).stat()  # A rank on another host may have written to another disk.
        self._draft.commit(manifest.render(contents))

    def _label_streamed(self) -> None:
        """One that is held under several names is stored once, under the first."""
        labels: dict[int, str] = {}
        for name, found in self._call.streamed.items():
            for path, each in found.items():
                label = self._labels[name][path] = labels.setdefault(id(each), label_of(name, path))
                if self._streamed.setdefault(label, each) is not each:
                    raise ValueError(f"Two stores or tables would be saved as {label}. Rename one.")

    def _pieces(self) -> Iterator[tuple[str, Any]]:
        for label, each in self._streamed.items():
            size = 1 if each.is_replicated else self._call.group.size
            if self._rank < size:
                yield from ((label, piece) for piece in each.state_pieces(self._rank, size))

    def _section(
        self, named: Mapping[str, Any], extras: Mapping[str, Any], streamed: Mapping[str, Any]
    ) -> tuple[Section, dict[str, Blob]]:
        encoder = Encoder()
        section: Section = {"parts": [], "objects": {}, "values": {}}
        for name, value in named.items():
            if name in self._labels or has_state(value):
                with streaming(name in self._labels):  # Tables that were not found must give their rows.
                    state = state_of(value)
                section["objects"][name] = {"state": encoder.encode(state, name), "form": form_of(value)}
            else:
                section["values"][name] = encoder.encode(value, name)
        section["values"] |= {name: encoder.encode(value, name) for name, value in extras.items()}
        if streamed:
            section["streamed"] = {label: encoder.encode(tree, label) for label, tree in streamed.items()}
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
