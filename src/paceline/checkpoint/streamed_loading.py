"""The stage of a load that cannot be undone: clearing stores and tables, and filling them again."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from paceline.checkpoint.collective_call import CheckpointCall
from paceline.checkpoint.objects import label_of
from paceline.checkpoint.storage import manifest, piece_files, tensor_files
from paceline.checkpoint.storage.manifest import PieceFileEntry, StreamedIndex
from paceline.checkpoint.streamed import Streamed, Wary


class _StreamedTarget(NamedTuple):
    """A streamed object to load."""

    name: str  # What this call of `load` calls it.
    streamed: Streamed
    label: str  # What the checkpoint calls it.


class StreamedLoader:
    """Loads the streamed objects of one call of `load`. All ranks call `prepare`, and later `load`."""

    def __init__(self, call: CheckpointCall) -> None:
        self._call = call
        self._targets: list[_StreamedTarget] = []
        self._files: list[PieceFileEntry] = []
        self._outlines: Mapping[str, Any] = {}
        self._own_states: Mapping[str, Any] = {}

    def prepare(
        self,
        names: Iterable[str],
        index: StreamedIndex,
        outlines: Mapping[str, Any],
        own_states: Mapping[str, Any],
    ) -> None:
        """Check that the checkpoint fits the streamed objects, and verify their files. Changes nothing.

        Args:
            names: All the names that were passed to `load`.
            index: The manifest's index of streamed objects.
            outlines: The saved outlines, by label.
            own_states: This rank's saved own states, by label.
        """
        self._targets = self._match_labels(names, index)
        self._files = index["parts"]
        self._outlines = outlines
        self._own_states = own_states
        for name, streamed, label in self._targets:
            try:
                streamed.check_outline(outlines[label])
            except (ValueError, TypeError, KeyError) as error:
                kind = KeyError if isinstance(error, KeyError) else ValueError
                raise kind(f"{name} does not fit the checkpoint: {' '.join(map(str, error.args))}") from error
        self._verify_files()

    def load(self) -> None:
        """Validate the pieces, and then replace the objects' contents with them."""
        if not self._targets:
            return
        self._call.run_collectively(self._validate)
        try:
            self._call.run_collectively(self._clear)
            self._call.run_collectively(self._fill)
        except BaseException as error:
            names = ", ".join(target.name for target in self._targets)
            error.add_note(f"These may be incomplete until a load succeeds: {names}.")
            raise

    def _match_labels(self, names: Iterable[str], index: StreamedIndex) -> list[_StreamedTarget]:
        """Pair each streamed object with its saved label. One that is held under several names comes once."""
        targets: dict[int, _StreamedTarget] = {}  # By the object's id.
        for name in sorted(names):
            present = self._call.streamed.get(name, {})
            labels = index["labels"].get(name, {})
            mismatch = f"{name} does not fit the checkpoint"
            for path in sorted(present.keys() | labels.keys()):
                full_name = label_of(name, path)
                if path not in labels:
                    raise ValueError(f"{mismatch}: {full_name} is a table in {name}, not in the checkpoint.")
                if path not in present:
                    raise ValueError(f"{mismatch}: {full_name} is a table in the checkpoint, not in {name}.")
                target = _StreamedTarget(full_name, present[path], labels[path])
                first = targets.setdefault(id(target.streamed), target)
                if first.label != target.label:
                    raise ValueError(f"{mismatch}: there {first.name} and {full_name} are not one.")
        return list(targets.values())

    def _verify_files(self) -> None:
        """The ranks divide the files among them. Of a file that is not needed, only the size is checked."""
        group = self._call.group
        path = self._call.path
        needed = {target.label for target in self._targets}
        with manifest.reporting_corruption(path):
            for entry in self._files[group.rank :: group.size]:
                if needed.isdisjoint(entry["pieces"]):
                    tensor_files.open_listed(path, entry).close()
                else:
                    piece_files.verify(path, entry)

    def _validate(self) -> None:
        """A dry run. Checksums show that the files are as they were written, but not that they make sense."""
        group = self._call.group
        path = self._call.path
        for number, (_, streamed, label) in enumerate(self._targets):
            with manifest.reporting_corruption(path, f"what it holds of {label}"):
                if isinstance(streamed, Wary):
                    streamed.check_own_state(self._outlines[label], self._own_states.get(label))
                if number % group.size != group.rank:
                    continue
                pieces = piece_files.read(path, self._files, label, skip_floats=True)
                if isinstance(streamed, Wary):
                    streamed.check_pieces(self._outlines[label], pieces)
                deque(pieces, maxlen=0)  # Decodes those that are left.

    def _clear(self) -> None:
        for _, streamed, label in self._targets:
            streamed.load_outline(self._outlines[label])

    def _fill(self) -> None:
        group = self._call.group
        path = self._call.path
        for _, streamed, label in self._targets:
            if streamed.is_replicated:
                pieces = piece_files.read(path, self._files, label)
            else:
                pieces = piece_files.read(path, self._files, label, start=group.rank, stride=group.size)
            streamed.load_pieces(pieces)
            streamed.load_own_state(self._own_states.get(label))
