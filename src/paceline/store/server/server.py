"""The main loop of a standalone parameter server, as `paceline server` and the launchers run it."""

import contextlib
import logging
import socket
import time
from collections.abc import Mapping
from pathlib import Path

from paceline.store.layout import BLOCK_BYTES
from paceline.store.rules import CustomRule
from paceline.store.server.recovery import recover
from paceline.store.server.service import StoreService
from paceline.store.server.state import ServerState
from paceline.wire.address import Address
from paceline.wire.loop import Loop

logger = logging.getLogger(__name__)

# Group commit: while requests keep coming, this long's worth of them share one wait for the disk.
_MAX_COMMIT_DELAY_SECONDS = 0.02
_NEXT_PART_SECONDS = 0.001  # How long a commit waits for the next part of a push that is under way.


class StoreServer:
    """A parameter server that has a thread to itself. It listens once it is made, and answers in `serve`.

    Args:
        address: Where to listen. The attribute of this name has the port that it got.
        folder: Makes it durable: it recovers from the journal there (see recovery.py), and answers nothing
            before it is on the disk.
        custom_rules: The functions that clients may name as optimizers.
        bound: A socket that is already bound to `address`.
    """

    def __init__(
        self,
        address: Address,
        folder: Path | None = None,
        custom_rules: Mapping[str, CustomRule] | None = None,
        bound: socket.socket | None = None,
    ) -> None:
        self._is_running = True
        self._has_replies = False
        self._state = ServerState(BLOCK_BYTES, custom_rules or {}, spill_folder=folder)
        with contextlib.ExitStack() as stack:
            self._loop = stack.enter_context(contextlib.closing(Loop()))
            if folder:
                stack.enter_context(recover(folder, self._state))
            self._service = StoreService(self._loop, self._state, address, self._on_replies, bound)
            stack.callback(self._service.close)
            self._resources = stack.pop_all()
        self.address = self._service.address

    def serve(self) -> None:
        """Answer requests until `stop` is called, and then close the connections and the journal.

        Raises:
            PacelineError: The journal cannot be written.
        """
        with self._resources:
            while self._is_running:
                self._loop.run_once(0 if self._has_replies else None)
                if self._has_replies:
                    self._commit_and_reply()
        logger.info("The server at %s has stopped.", self.address)

    def stop(self) -> None:
        """Make `serve` return. Any thread, or a signal handler, may call it."""
        self._is_running = False
        self._loop.wake()

    def _on_replies(self) -> None:
        self._has_replies = True

    def _commit_and_reply(self) -> None:
        """Send the replies that are ready, after syncing every change that they could reveal."""
        if journal := self._state.journal:
            self._gather_requests()
            journal.commit()
            self._state.is_mid_push = False
        with self._loop.lock:
            self._has_replies = False
            self._service.flush()

    def _gather_requests(self) -> None:
        """Take in requests for as long as they keep coming, so that one commit serves them all."""
        deadline = time.monotonic() + _MAX_COMMIT_DELAY_SECONDS
        while self._loop.run_once(_NEXT_PART_SECONDS if self._state.is_mid_push else 0):
            if time.monotonic() >= deadline:
                break
