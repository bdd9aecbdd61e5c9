"""`Driver`: decides which thread runs a loop. A caller that waits does, which saves two thread hand-offs."""

import math
import numbers
import threading
import time
from typing import Any

from paceline.errors import WaitTimeout
from paceline.wire.loop import Loop
from paceline.work import Progress, Work

_RETURN_SECONDS = 0.001  # A caller that drove the loop this recently is likely to be back.


def check_timeout(timeout: float | None) -> None:
    """Raise `TypeError` or `ValueError` unless a user's timeout is None or a number that is not negative."""
    if timeout is not None:
        if not isinstance(timeout, numbers.Real):
            raise TypeError(f"A timeout is a number of seconds or None, not {type(timeout).__name__}.")
        if not timeout >= 0:
            raise ValueError(f"A timeout cannot be {timeout}.")


class Driver:
    """Keeps a loop running, in the leader/followers pattern.

    The first caller to wait is the leader, and takes the loop over. Later callers are followers, and sleep
    until their work ends. While there is no leader, a background thread called `name` runs the loop.
    """

    def __init__(self, loop: Loop, name: str) -> None:
        self._loop = loop
        self._leader_lock = threading.RLock()
        self._followers: set[threading.Event] = set()
        self._last_led_at = 0.0
        self._is_running = True
        self._is_in_background = False
        self.progress = Progress(name, self._needs_background, self._run_in_background)
        self.progress.post()

    def wait(self, work: Work, seconds: float | None) -> bool:
        """Wait at most `seconds` for `work`, and return whether it ended.

        Whoever ends it from outside the loop must wake the loop.
        """
        self.progress.refuse_nesting()
        try:
            if self._leader_lock.acquire(blocking=False):
                self._lead(work, time.monotonic() + (math.inf if seconds is None else seconds))
            else:
                self._follow(work, seconds)
        finally:
            try:
                # First, and without asking who holds it, so that Ctrl-C finds no gap to leave it held.
                self._leader_lock.release()
            except RuntimeError:
                pass
            finally:
                self.progress.post()
                if self._followers:
                    self.progress.hurry()
        return work.done

    def stop(self) -> None:
        """Stop the background thread, once all work has ended. Afterwards no thread is inside the loop."""
        self._is_running = False
        self._loop.wake()
        with self._leader_lock:
            self.progress.stop()

    def _lead(self, work: Work, deadline: float) -> None:
        if self._is_in_background:
            self._loop.wake()
        with self.progress.lock:
            while not work.done:
                self._loop.run_once(max(deadline - time.monotonic(), 0))
                self._last_led_at = time.monotonic()
                if self._last_led_at >= deadline:
                    break

    def _follow(self, work: Work, seconds: float | None) -> None:
        ended = threading.Event()
        self._followers.add(ended)
        try:
            self.progress.post()
            work._listen(ended.set)
            ended.wait(None if seconds is None else min(seconds, threading.TIMEOUT_MAX))
        finally:
            self._followers.remove(ended)

    def _needs_background(self) -> bool:
        """Whether the background thread should run the next iteration."""
        self._is_in_background = True  # Set before the lock is tried. A leader does the reverse.
        if self._is_running and self._leader_lock.acquire(blocking=False):
            self._leader_lock.release()
            if self._followers or time.monotonic() - self._last_led_at > _RETURN_SECONDS:
                return True
            self.progress.post()
        self._is_in_background = False
        return False

    def _run_in_background(self) -> None:
        self._loop.run_once(None)


class DrivenWork(Work):
    """A `Work` whose waiter drives the loop, with or without a timeout."""

    def __init__(self, driver: Driver) -> None:
        super().__init__(driver.progress, [])
        self._driver = driver

    def result(self) -> Any:
        """Wait for the operation, and raise its error. It has no result unless a subclass gives one."""
        self.wait()

    def _block(self, seconds: float | None) -> None:
        if not self._driver.wait(self, seconds):
            raise WaitTimeout(f"The operation did not complete within {seconds:g} s.")
