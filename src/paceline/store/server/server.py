"""A parameter server that has its thread to itself."""

import contextlib
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType

from paceline.store.layout import BLOCK_BYTES
from paceline.store.persistence.journal import Journal
from paceline.store.rules import Custom
from paceline.store.server.service import Service
from paceline.store.server.state import Keeper
from paceline.wire.address import Address
from paceline.wire.loop import Loop

_GATHER_SECONDS = 0.02  # While requests keep coming, this long's worth share one wait for the disk.
_LULL_SECONDS = 0.001  # How long they wait for the next part of a push.


class Server:
    """With a `folder`, nothing is answered before it is on the disk."""

    def __init__(
        self,
        address: Address,
        folder: Path | None = None,
        customs: Mapping[str, Custom] = MappingProxyType({}),
        bound: socket.socket | None = None,
    ) -> None:
        self._is_running, self._has_answers = True, False
        with contextlib.ExitStack() as stack:
            self._loop = stack.enter_context(contextlib.closing(Loop()))
            keeper = Keeper(BLOCK_BYTES, customs, folder)
            self._journal = stack.enter_context(Journal(folder, keeper)) if folder else None
            self._service = Service(self._loop, keeper, address, self._note_answers, bound)
            stack.callback(self._service.close)
            self._closing = stack.pop_all()
        self.address = self._service.address

    def serve(self) -> None:
        """Until `stop`."""
        with self._closing:
            while self._is_running:
                self._loop.turn(0 if self._has_answers else None)
                if self._has_answers:
                    self._answer()

    def stop(self) -> None:
        """From any thread, or a signal handler."""
        self._is_running = False
        self._loop.kick()

    def _note_answers(self) -> None:
        self._has_answers = True

    def _answer(self) -> None:
        if self._journal:
            until = time.monotonic() + _GATHER_SECONDS
            while self._loop.turn(_LULL_SECONDS * self._journal.expects_more) and time.monotonic() < until:
                pass
            self._journal.commit()
        with self._loop.lock:
            self._has_answers = False
            self._service.flush()
