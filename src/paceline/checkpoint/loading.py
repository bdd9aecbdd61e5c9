"""`paceline.load`."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from paceline.checkpoint.collective_call import Call
from paceline.checkpoint.objects import (
    backup,
    check_form,
    has_state,
    is_all_streamed,
    is_plain_copy,
    named_for,
)
from paceline.checkpoint.storage import folders, manifest, tensor_files
from paceline.checkpoint.storage.encoding import Decoder
from paceline.checkpoint.storage.manifest import Contents, Section
from paceline.checkpoint.streamed import is_streamed, streaming
from paceline.checkpoint.streamed_loading import Refill
from paceline.rng import STREAMS, RngState


def load(path: str | os.PathLike[str], **objects: Any) -> dict[str, Any]:
    """Called by all ranks: give these objects and the random streams their saved states.

    Returns the plain values that were saved beside them. If it raises, it does so on every rank, and nothing
    has changed: `FileNotFoundError` where there is no checkpoint, `PacelineError` for a damaged or newer one,
    `KeyError` for an object that it lacks, and `ValueError` for one that it does not fit. Only a failure
    of a server or disk while stores and tables are being filled leaves those incomplete, and says so.
    """
    call = Call("load", path, objects)
    reader = _Reader(call, objects)
    with call.sparing_collections(), contextlib.ExitStack() as lock, contextlib.ExitStack() as undo:
        generations = call.together(lambda: reader.read(lock))
        call.agree({"The checkpoint": f"the save {generations[call.group.rank]}"})
        call.together(lambda: reader.load_fallible(undo))
        reader.refill.run()
        undo.pop_all()
        for name, state in reader.plain_copies.items():
            reader.give(name, state)
    return reader.values


class _Change(NamedTuple):
    name: str
    before: Any
    after: Any


def _usable(saved: Any) -> RngState:
    """The generators are the judges of their states, but NumPy would read its key at any position."""
    streams, before = RngState(*saved), RngState.capture()
    try:
        streams.install()
    finally:
        before.install()
    if not 0 <= (state := streams.numpy_state["state"]).get("pos", 0) <= len(state.get("key", ())):
        raise ValueError("its state of NumPy's generator is out of range")
    return streams


class _Reader:
    """One rank's part in a load. Models that cannot refuse their state come last, and so need no backup."""

    def __init__(self, call: Call, objects: Mapping[str, Any]) -> None:
        self._path, self._group, self._objects = call.path, call.group, objects
        self._fallible: list[_Change] = []
        self._streamed, self.refill = call.streamed, Refill(call)
        self.plain_copies: dict[str, Any] = {}

    def read(self, lock: contextlib.ExitStack) -> str:
        """Check and decode everything, and change nothing. Returns which save it was."""
        for name, target in self._objects.items():
            if not (is_streamed(target) or (has_state(target) and hasattr(target, "load_state_dict"))):
                raise TypeError(
                    f"{name} is a {type(target).__name__}, which has no state_dict and load_state_dict. "
                    "Plain values are not passed to load: it returns them."
                )
        if not self._path.exists():
            raise FileNotFoundError(errno.ENOENT, "No such checkpoint", str(self._path))
        if not self._path.is_dir():
            raise NotADirectoryError(errno.ENOTDIR, "A checkpoint is a folder, not a file", str(self._path))
        lock.enter_context(folders.locked(self._path, fcntl.LOCK_SH))
        contents = manifest.read(self._path)
        rank, size = self._group.rank, self._group.size
        with manifest.refusing_damage(self._path):
            is_same_size = len(contents["ranks"]) == size
            common, own = contents["common"], contents["ranks"][rank if is_same_size else 0]
            common_tensors, own_tensors = self._tensors(common), self._tensors(own)
            for unused in () if is_same_size else contents["ranks"][1 + rank :: size]:
                self._tensors(unused)
            decoder = Decoder(common_tensors)
            self.values = {name: decoder.decode(node) for name, node in common["values"].items()}
            shared, private = Decoder(own_tensors).decode(own["values"]["streams"])
            outlines = {label: decoder.decode(node) for label, node in common.get("streamed", {}).items()}
            own_states = own.get("streamed", {}) if is_same_size else {}
            own_states = {label: Decoder(own_tensors).decode(node) for label, node in own_states.items()}
            self._streams = _usable(shared), _usable(private) if private and is_same_size else None
        for name in self._objects:
            if name not in common["objects"] and name not in own["objects"]:
                raise KeyError(self._lack(name, contents))
        self.refill.plan(self._objects, manifest.streaming_of(contents), outlines, own_states)
        for name in self._objects:
            if name in common["objects"]:
                self._plan(name, common["objects"][name], common_tensors)
            elif is_same_size:
                self._plan(name, own["objects"][name], own_tensors)
        return contents["generation"]

    def load_fallible(self, undo: contextlib.ExitStack) -> None:
        undo.callback(STREAMS.restore, *STREAMS.snapshot())
        for name, before, after in self._fallible:
            undo.push(partial(self._go_back, name, backup(self._objects[name], before)))
            try:
                self.give(name, after)
            except Exception as error:
                raise ValueError(
                    f"{name} does not fit the checkpoint: {type(error).__name__}: {error}"
                ) from error
        STREAMS.restore(*self._streams)

    def give(self, name: str, state: Any) -> None:
        with streaming(name in self._streamed):
            self._objects[name].load_state_dict(state)

    def _go_back(self, name: str, state: Any, _kind: object, failure: Any, _traceback: object) -> None:
        try:
            self.give(name, state)
        except Exception as error:
            failure.add_note(f"{name} may have changed: it refused its own earlier state too ({error!r}).")

    def _tensors(self, section: Section) -> dict[str, Tensor]:
        return {
            name: each
            for part in section["parts"]
            for name, each in tensor_files.read(self._path, part).items()
        }

    def _plan(self, name: str, entry: manifest.Object, tensors: Mapping[str, Tensor]) -> None:
        target = self._objects[name]
        with streaming(name in self._streamed):
            current = {} if is_all_streamed(target) else target.state_dict()

        def saved(borrow: bool) -> Any:
            with manifest.refusing_damage(self._path):
                return named_for(target, current, Decoder(tensors, borrow).decode(entry["state"]))

        check_form(name, target, entry.get("form", []))
        if is_all_streamed(target):
            with manifest.refusing_damage(self._path):
                keys = ", ".join(saved(borrow=True))
            if keys:
                raise ValueError(f"{name} does not fit the checkpoint: that has {keys} too.")
        elif is_plain_copy(target, current, borrowed := saved(borrow=True)):
            self.plain_copies[name] = borrowed
        else:
            self._fallible.append(_Change(name, current, saved(borrow=False)))

    def _lack(self, name: str, contents: Contents) -> str:
        if name in contents["common"]["values"]:
            return f"{name} was saved in {self._path} as a plain value: take it from what load returns."
        held = ", ".join([*contents["common"]["objects"], *contents["ranks"][0]["objects"]]) or "none"
        return f"The checkpoint {self._path} has no object named {name}. Its objects: {held}."
