"""Exponential backoff, for loops that retry or poll."""

from collections.abc import Iterator

_GROWTH = 1.5


def backoff(first: float, limit: float) -> Iterator[float]:
    """An endless series of delays in seconds, which grow from `first` to `limit`.

    The caller sleeps, so that it decides what to check between tries and when to give up.
    """
    delay = first
    while True:
        yield delay
        delay = min(_GROWTH * delay, limit)
