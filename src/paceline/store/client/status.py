"""Asks a server for its metrics. This needs no PyTorch, so that `paceline status` starts quickly."""

import contextlib
from time import sleep
from typing import Any

from paceline.errors import PacelineError
from paceline.store.protocol import SERVICE, ReplyFrame, Status
from paceline.wire.address import Address
from paceline.wire.connection import BadFrame
from paceline.wire.rpc.client import PollingClient
from paceline.wire.rpc.connector import Connector

_RATES = ("pushes", "pulls", "bytes_in", "bytes_out")


def status(address: Address, interval: float, timeout: float) -> dict[str, Any]:
    """One server's entry in `paceline status --json`. Asking joins no group, so no worker waits for it.

    Args:
        address: The server's.
        interval: The seconds between the two samples that rates are taken from.
        timeout: The seconds that connecting, and each sample, may take.

    Returns:
        The server's metrics; or if it is unreachable, only `address`, `health` and the `problems`.
    """
    connector = Connector(address._replace(scheme=address.scheme or "tcp"), SERVICE, timeout=timeout)
    try:
        with contextlib.closing(PollingClient(ReplyFrame)) as client:
            client.connect(connector)
            before = _sample(client, timeout)
            sleep(interval)
            after = _sample(client, timeout)
    except (OSError, UnicodeError, BadFrame, PacelineError, ImportError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        return {"address": str(address), "health": "unreachable", "problems": [cause]}
    seconds = after["seconds"] - before["seconds"]
    return {
        "address": str(address),
        "health": "degraded" if after["problems"] else "ok",
        **after,
        "mean_staleness": after["total_staleness"] / max(after["async_pushes"], 1),
        "per_second": {name: (after[name] - before[name]) / seconds for name in _RATES},
    }


def _sample(client: PollingClient, timeout: float) -> dict[str, Any]:
    client.send([(0, Status())], [b"", b""])
    replies: ReplyFrame = client.recv(timeout)
    if len(replies) != 1:
        raise BadFrame(f"it sent {len(replies)} answers to one request")
    [(_, failure, result)] = replies
    if failure:
        raise failure.error()
    return result
