"""How a durable server recovers from being killed.

[Note: Recovery]

A server with a directory keeps one file, its journal (persistence/journal.py): a snapshot of its
`ServerState`, followed by every change since. Clients number their requests, and keep each one until it is
answered. Together these make every push count exactly once. Only `paceline server --dir` has a directory. Any
other server's values end with it, and its clients raise `PeerError`.

A *change* is a request that alters the state, such as a push (`protocol.Change`). A *round* is the sum of one
push from each synchronous worker to one key (rounds.py).

While the server runs:

1. `ServerState.apply_change` applies a change in memory, and appends it to the journal.
2. `StoreServer._commit_and_reply` syncs the journal, and only then sends the replies. So whatever a client
   has seen acknowledged is on the disk. When the log has grown long, that commit writes a snapshot instead.

Paceline does not restart it. When its operator does, with the same address and directory:

3. `recover`, below, restores the snapshot (snapshot.py): values, optimizer state, workers with the number
   of each one's last change, and rounds that still lacked some workers' pushes.
4. It replays the later changes through the same `apply_change`. The state machine is deterministic, as custom
   rules must be too, so the result has every change that was acknowledged, and perhaps some that were not.
   A torn last write is dropped: no client had been told of it. Damage to anything earlier stops the start,
   and leaves the file as it is.
5. `StoreService` starts to listen, and waits for the restored workers: `RESTART_SECONDS` for one that others
   may depend on, and `UNNEEDED_SECONDS` for any other. One that is not back by then is treated as dead.

Meanwhile each client (client/remote.py):

6. Keeps trying to reconnect, for `STARTUP_SECONDS` or its timeout if that is shorter. It then sends `Hello`
   again, with the number of the last change that it saw acknowledged. `Membership.rejoin` refuses it if the
   server lacks that change, as with an older directory.
7. Resends its unanswered requests, with their old numbers. `ServerState._apply_once` skips the changes
   that the journal already had, and applies the rest. Pulls and barriers that were waiting are not saved:
   they come back in this way.
"""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from paceline.store.persistence.journal import Journal, LoggedChange
from paceline.store.protocol import Hello, SetRule
from paceline.store.server import snapshot
from paceline.store.server.state import ServerState

logger = logging.getLogger(__name__)


def recover(folder: Path, state: ServerState) -> Journal:
    """Bring a new `state` to what `folder` holds, if anything, and journal its changes there from now on.

    Returns:
        The open journal. The caller commits it before any reply is sent, and closes it.

    Raises:
        PacelineError: Another server has the folder, or its file is damaged or does not fit this server.
    """
    journal = Journal(folder, load=partial(_load, state), take_snapshot=partial(snapshot.dump, state))
    state.journal = journal  # Only now, so that the replay was not journalled again.
    return journal


def _load(state: ServerState, snapshot_values: Iterator[Any], changes: Iterator[LoggedChange]) -> None:
    snapshot.restore(state, snapshot_values)
    num_replayed = 0
    for change in changes:
        _replay(state, change)
        num_replayed += 1
    logger.info("Restored a snapshot, and replayed %d changes.", num_replayed)


def _replay(state: ServerState, change: LoggedChange) -> None:
    """Apply a logged change again. It needs no check: one that failed its own was logged as a `Refusal`."""
    request = change.request
    if isinstance(request, SetRule):
        snapshot.require_rule(state, request.rule)
    try:
        if isinstance(request, Hello):
            state.membership.join(request)
        else:
            worker = state.membership.workers[change.client_id]
            state.apply_change(worker, change.number, request, change.ids, change.data)
    except Exception:
        # One that raised the first time, as a custom rule may, is replayed for what it did before that.
        if not change.raised:
            raise
