"""The part of a load that cannot be undone: clearing stores and tables, and filling them again."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from paceline.checkpoint.collective_call import Call
from paceline.checkpoint.objects import label_of
from paceline.checkpoint.storage import manifest, piece_files, tensor_files
from paceline.checkpoint.streamed import Streamed, SupportsValidation


class Refill:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._targets: dict[int, tuple[str, Streamed, str]] = {}  # Its name now, itself, its stored label.

    def plan(
        self,
        names: Iterable[str],
        saved: manifest.Streaming,
        outlines: Mapping[str, Any],
        own_states: Mapping[str, Any],
    ) -> None:
        """Check that each fits, and verify this rank's share of their files. Changes nothing."""
        self._files, self._outlines, self._own_states = saved["parts"], outlines, own_states
        for name in sorted(names):
            self._match(name, saved["labels"].get(name, {}))
        for name, target, label in self._targets.values():
            try:
                target.check_outline(outlines[label])
            except (ValueError, TypeError, KeyError) as error:
                kind = KeyError if isinstance(error, KeyError) else ValueError
                raise kind(f"{name} does not fit the checkpoint: {' '.join(map(str, error.args))}") from error
        wanted = {label for _, _, label in self._targets.values()}
        with manifest.refusing_damage(self._call.path):
            for part in self._files[self._call.group.rank :: self._call.group.size]:
                if wanted.isdisjoint(part["pieces"]):
                    tensor_files.opened(self._call.path, part).close()
                else:
                    piece_files.verify(self._call.path, part)

    def run(self) -> None:
        if not self._targets:
            return
        self._call.together(self._rehearse)
        try:
            self._call.together(self._clear)
            self._call.together(self._fill)
        except BaseException as error:
            names = ", ".join(name for name, _, _ in self._targets.values())
            error.add_note(f"These may be incomplete until a load succeeds: {names}.")
            raise

    def _match(self, name: str, labels: Mapping[str, str]) -> None:
        found = self._call.streamed.get(name, {})
        for path in sorted(found.keys() | labels.keys()):
            where = label_of(name, path)
            if path not in found or path not in labels:
                has, lacks = (name, "the checkpoint") if path in found else ("the checkpoint", name)
                raise ValueError(
                    f"{name} does not fit the checkpoint: {where} is a table in {has}, not in {lacks}."
                )
            first, _, label = self._targets.setdefault(id(found[path]), (where, found[path], labels[path]))
            if label != labels[path]:
                raise ValueError(
                    f"{name} does not fit the checkpoint: there {first} and {where} are not one."
                )

    def _rehearse(self) -> None:
        """Checksums show that the files are as they were written, but not that they make sense."""
        group, path = self._call.group, self._call.path
        for number, (_, target, label) in enumerate(self._targets.values()):
            with manifest.refusing_damage(path, f"what it holds of {label}"):
                if isinstance(target, SupportsValidation):
                    target.check_own_state(self._outlines[label], self._own_states.get(label))
                if number % group.size == group.rank:
                    skimmed = piece_files.read(path, self._files, label, skims=True)
                    if isinstance(target, SupportsValidation):
                        target.check_pieces(self._outlines[label], skimmed)
                    deque(skimmed, 0)

    def _clear(self) -> None:
        for _, target, label in self._targets.values():
            target.load_outline(self._outlines[label])

    def _fill(self) -> None:
        group = self._call.group
        for _, target, label in self._targets.values():
            deal = (0, 1) if target.is_replicated else (group.rank, group.size)
            target.load_pieces(piece_files.read(self._call.path, self._files, label, *deal))
            target.load_own_state(self._own_states.get(label))
