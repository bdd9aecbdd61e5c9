"""`paceline.load`.

A load changes nothing unless it can finish. So it goes from what may fail to what cannot be undone:

1. Verify and decode the files, and check that they fit the objects.
2. Load the objects that might refuse their state, with a backup of each to roll back to.
3. Clear and fill the streamed objects, which are too large to back up.
4. Load the models that only copy tensors. They cannot refuse, and so need no backup.
"""

import contextlib
import errno
import fcntl
import logging
import os
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from paceline.checkpoint.collective_call import CheckpointCall
from paceline.checkpoint.objects import (
    backup,
    check_structure,
    current_state,
    has_state_dict,
    is_fully_streamed,
    is_plain_copy,
    restore_keys,
)
from paceline.checkpoint.storage import manifest, tensor_files
from paceline.checkpoint.storage.encoding import TreeDecoder
from paceline.checkpoint.storage.manifest import Manifest, ManifestSection, ObjectEntry
from paceline.checkpoint.streamed import is_streamed, streaming
from paceline.checkpoint.streamed_loading import StreamedLoader
from paceline.fileio.atomic import locked
from paceline.rng import STREAMS
from paceline.util.generators import RngState

logger = logging.getLogger(__name__)


def load(path: str | os.PathLike[str], **objects: Any) -> dict[str, Any]:
    """Give these objects and the random streams the states in a checkpoint. All ranks must call it.

    If it raises, it does so on every rank, and nothing has changed. The one exception is a failure of a
    server or a disk while stores and tables are being filled: that leaves those incomplete, and says so.

    Args:
        path: The checkpoint's folder, which all ranks must see.
        **objects: Objects with `state_dict` and `load_state_dict`, stores and tables, under the names that
            they were saved with. Other saved objects are skipped.

    Returns:
        All the plain values that were saved, by name.

    Raises:
        FileNotFoundError: There is no checkpoint at `path`.
        PacelineError: The checkpoint is damaged, or has a newer format.
        KeyError: It has no object of one of these names.
        ValueError: It does not fit one of the objects.
        TypeError: A plain value was passed.
        MismatchError: The ranks passed different paths, names or tables, or see different checkpoints.
        PeerError: A rank or a server was lost.
    """
    call = CheckpointCall("load", path, objects)
    reader = _CheckpointReader(call, objects)
    with call.gc_paused(), contextlib.ExitStack() as lock, contextlib.ExitStack() as rollback:
        generation = call.run_collectively(reader.read, lock)[call.group.rank]
        call.require_agreement({"The checkpoint": f"the save {generation}"})
        call.run_collectively(reader.load_fallible, rollback)
        reader.streamed_loader.load()
        rollback.pop_all()
        reader.load_plain_copies()
    logger.debug("Loaded %s, generation %s.", call.path, generation)
    return reader.values


class _FallibleLoad(NamedTuple):
    """An object that might refuse its saved state."""

    name: str
    current: Any
    saved: Any


class _CheckpointReader:
    """One rank's work in a load. Its public methods are the stages, in order.

    Attributes:
        values: The plain values, once they are read.
        streamed_loader: Does the stage of the streamed objects.
    """

    def __init__(self, call: CheckpointCall, objects: Mapping[str, Any]) -> None:
        self.values: dict[str, Any] = {}
        self.streamed_loader = StreamedLoader(call)
        self._call = call
        self._objects = objects
        self._fallible: list[_FallibleLoad] = []
        self._plain_copies: dict[str, Any] = {}

    def read(self, lock: contextlib.ExitStack) -> str:
        """Verify and decode everything, and change nothing. Returns the checkpoint's generation.

        No save can change the folder until `lock` closes.
        """
        self._check_arguments()
        path = self._call.path
        lock.enter_context(locked(path, fcntl.LOCK_SH))
        contents = manifest.read(path)

        # After a save by another number of ranks, only the common random streams come from a rank's section.
        is_same_size = len(contents["ranks"]) == self._call.group.size
        common = contents["common"]
        own = contents["ranks"][self._call.group.rank if is_same_size else 0]
        with manifest.reporting_corruption(path):
            common_tensors = self._read_tensors(common)
            own_tensors = self._read_tensors(own)
            if not is_same_size:
                self._verify_unused_sections(contents)
            decoder = TreeDecoder(common_tensors)
            self.values = {name: decoder.decode(node) for name, node in common["values"].items()}
            outlines = {label: decoder.decode(node) for label, node in common.get("streamed", {}).items()}
            own_nodes = own.get("streamed", {}) if is_same_size else {}
            own_states = {label: TreeDecoder(own_tensors).decode(node) for label, node in own_nodes.items()}
            common_rng, own_rng = TreeDecoder(own_tensors).decode(own["values"]["streams"])
            self._common_rng = _validated_rng_state(common_rng)
            self._own_rng = _validated_rng_state(own_rng) if own_rng and is_same_size else None
            self._iteration = _saved_iteration(own["values"])

        for name in self._objects:
            if name not in common["objects"] and name not in own["objects"]:
                raise self._missing_object(name, contents)
        self.streamed_loader.prepare(self._objects, manifest.streamed_index(contents), outlines, own_states)
        for name in self._objects:
            if name in common["objects"]:
                self._prepare(name, common["objects"][name], common_tensors)
            elif is_same_size:
                self._prepare(name, own["objects"][name], own_tensors)
        return contents["generation"]

    def load_fallible(self, rollback: contextlib.ExitStack) -> None:
        """Load the random streams and the objects that might refuse. Unwinding `rollback` undoes it."""
        rollback.callback(STREAMS.restore, *STREAMS.snapshot())
        for name, current, saved in self._fallible:
            rollback.push(partial(self._roll_back, name, backup(self._objects[name], current)))
            try:
                self._load_state(name, saved)
            except Exception as error:
                raise ValueError(
                    f"{name} does not fit the checkpoint: {type(error).__name__}: {error}"
                ) from error
        STREAMS.restore(self._common_rng, self._own_rng, self._iteration)

    def load_plain_copies(self) -> None:
        """Load the models that cannot refuse, straight from the mapped files."""
        for name, state in self._plain_copies.items():
            self._load_state(name, state)

    def _check_arguments(self) -> None:
        for name, target in self._objects.items():
            if not (is_streamed(target) or (has_state_dict(target) and hasattr(target, "load_state_dict"))):
                raise TypeError(
                    f"{name} is a {type(target).__name__}, which has no state_dict and load_state_dict. "
                    "Plain values are not passed to load: it returns them."
                )
        path = self._call.path
        if not path.exists():
            raise FileNotFoundError(errno.ENOENT, "No such checkpoint", str(path))
        if not path.is_dir():
            raise NotADirectoryError(errno.ENOTDIR, "A checkpoint is a folder, not a file", str(path))

    def _read_tensors(self, section: ManifestSection) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for entry in section["parts"]:
            tensors |= tensor_files.read(self._call.path, entry)
        return tensors

    def _verify_unused_sections(self, contents: Manifest) -> None:
        """Damage is reported even in files that no rank needs. The ranks divide those among them."""
        group = self._call.group
        for section in contents["ranks"][1 + group.rank :: group.size]:
            self._read_tensors(section)

    def _prepare(self, name: str, entry: ObjectEntry, tensors: Mapping[str, Tensor]) -> None:
        """Check and decode an object's state, and choose the stage that loads it."""
        target = self._objects[name]
        with streaming(name in self._call.streamed):
            current = current_state(target)

        def decode(borrow: bool) -> Any:
            with manifest.reporting_corruption(self._call.path):
                return restore_keys(target, current, TreeDecoder(tensors, borrow).decode(entry["state"]))

        check_structure(name, target, entry.get("form", []))
        borrowed = decode(borrow=True)
        if is_fully_streamed(target):
            with manifest.reporting_corruption(self._call.path):
                extra_keys = ", ".join(borrowed)
            if extra_keys:
                raise ValueError(f"{name} does not fit the checkpoint: that has {extra_keys} too.")
        elif is_plain_copy(target, current, borrowed):
            self._plain_copies[name] = borrowed
        else:
            logger.debug("%s is loaded with a backup, since it might refuse its state.", name)
            self._fallible.append(_FallibleLoad(name, current, saved=decode(borrow=False)))

    def _load_state(self, name: str, state: Any) -> None:
        with streaming(name in self._call.streamed):
            self._objects[name].load_state_dict(state)

    def _roll_back(self, name: str, state: Any, _kind: object, failure: Any, _traceback: object) -> None:
        """An `ExitStack`'s exit callback, in which `failure` is the error that ended the load."""
        try:
            self._load_state(name, state)
        except Exception as error:
            failure.add_note(f"{name} may have changed: it refused its own earlier state too ({error!r}).")

    def _missing_object(self, name: str, contents: Manifest) -> KeyError:
        path = self._call.path
        if name in contents["common"]["values"]:
            return KeyError(f"{name} was saved in {path} as a plain value: take it from what load returns.")
        saved = ", ".join([*contents["common"]["objects"], *contents["ranks"][0]["objects"]]) or "none"
        return KeyError(f"The checkpoint {path} has no object named {name}. Its objects: {saved}.")


def _saved_iteration(values: Mapping[str, Any]) -> int | None:
    """The number that whole-batch draws go on from. Checkpoints of earlier releases have none."""
    iteration = values.get("iteration")
    if not (iteration is None or type(iteration) is int):
        raise ValueError("its number of the iteration is no integer")
    return iteration


def _validated_rng_state(saved: Any) -> RngState:
    """The saved states of the random generators, once each generator has accepted its own."""
    state = RngState(*saved)
    before = RngState.capture()
    try:
        state.install()
    finally:
        before.install()
    # NumPy accepts any position, and would then read outside its key.
    numpy_state = state.numpy_state["state"]
    if not 0 <= numpy_state.get("pos", 0) <= len(numpy_state.get("key", ())):
        raise ValueError("its state of NumPy's generator is out of range")
    return state
