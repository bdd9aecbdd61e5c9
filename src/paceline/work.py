"""`Work`, the handle of an operation under way, and `Progress`, which decides what thread drives it."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from paceline._torch.distributed import PythonWork
from paceline.errors import PacelineError, WaitTimeout

# How long an operation is left for its own caller to drive. A caller that waits at once saves two
# hand-offs between threads, which cost more than a small collective.
_GRACE_SECONDS = 0.001
_CALLBACK_THREADS = 16


class Progress:
    """Drives pending operations: in a thread that waits for one, and otherwise in the background.

    Args:
        name: That of the background threads.
        is_pending: Whether any operation is pending.
        advance: Does some of what is pending, and may block. It runs in the one thread that holds `lock`.
    """

    def __init__(self, name: str, is_pending: Callable[[], bool], advance: Callable[[], None]) -> None:
        self.lock = threading.RLock()
        self.is_driving: Callable[[], bool] = self.lock._is_owned  # type: ignore[attr-defined]
        self._callbacks = ThreadPoolExecutor(_CALLBACK_THREADS, name)
        self._is_pending = is_pending
        self._advance = advance
        self._posted = threading.Event()
        self._hurried = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._starting = threading.Lock()

    def post(self) -> None:
        """Note that an operation became pending."""
        if not self._posted.is_set():
            self._posted.set()
            if self._starting.acquire(blocking=False):
                self._thread.start()

    def hurry(self) -> None:
        """Note that an operation will be awaited in a way that cannot drive it."""
        self._hurried.set()

    def call_back(self, callback: Callable[[], object]) -> None:
        """Run a user's callback on another thread: it may wait for operations that this one must drive."""
        try:
            self._callbacks.submit(callback)
        except RuntimeError:  # The interpreter is shutting down.
            callback()

    def refuse_nesting(self) -> None:
        """Raise a `PacelineError` if this thread is already driving, as in a signal handler."""
        if self.is_driving():
            raise PacelineError(
                "A signal handler cannot communicate while the call that it interrupted is under way. Set a "
                "flag in the handler, and act on it in the training loop."
            )

    def drive(self, work: "Work") -> None:
        """Complete `work` in this thread, unless another thread is driving."""
        self.refuse_nesting()
        if self.lock.acquire(blocking=False):
            try:
                while not work.done:
                    self._advance()
            finally:
                self.lock.release()

    def stop(self) -> None:
        """End the background thread, once nothing is pending."""
        self._stopped = True
        self._posted.set()
        self._hurried.set()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join()
        self._callbacks.shutdown(wait=False)

    def _serve(self) -> None:
        while not self._stopped or self._is_pending():
            self._posted.wait(0 if self._stopped else None)
            self._posted.clear()
            self._hurried.wait(_GRACE_SECONDS)
            self._hurried.clear()
            if self._is_pending() and self.lock.acquire(blocking=not self._posted.is_set()):
                try:
                    while self._is_pending():
                        self._advance()
                finally:
                    self.lock.release()


class Work(PythonWork):
    """The handle of an asynchronous operation. That completes by itself, whether or not anyone waits.

    Args:
        progress: What drives the operation, or None if something else completes it.
        outputs: The tensors that `result` returns.
    """

    _listening = threading.Lock()

    def __init__(self, progress: Progress | None, outputs: list[torch.Tensor]) -> None:
        super().__init__()
        self.done = False
        self.is_awaited = False
        self.source = -1
        self._progress = progress
        self._outputs = outputs
        self._failure: BaseException | None = None
        self._listeners: list[Callable[[], object]] = []

    def complete(self, failure: BaseException | None = None) -> None:
        """Mark the operation as ended, with an error if it failed, and wake those who wait."""
        with self._listening:
            self._failure = failure
            self.done = True
        for listener in self._listeners:
            listener()
        self._listeners.clear()

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        """Block until the operation ends, and raise its error if it failed.

        Args:
            timeout: The longest wait, as a `timedelta` or in seconds. None or zero sets no limit.

        Returns:
            True.

        Raises:
            TimeoutError: The time has passed. The operation is still under way, and can be waited for again.
        """
        if not self.done:
            seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
            self._block(seconds if seconds and seconds > 0 else None)
        if self._failure is not None:
            raise self._failure
        return True

    def _block(self, seconds: float | None) -> None:
        self.is_awaited = True
        if seconds is None and self._progress is not None:
            self._progress.drive(self)
        if not self.done:
            ended = threading.Event()
            self._listen(ended.set)
            if not ended.wait(seconds):
                raise WaitTimeout(f"The operation did not complete within {seconds:g} s.")

    def _listen(self, listener: Callable[[], object]) -> None:
        with self._listening:
            pending = not self.done
            if pending:
                self._listeners.append(listener)
        if not pending:
            listener()
        elif self._progress is not None:
            self._progress.hurry()

    def get_future(self) -> torch.futures.Future:
        """A future of the `result`."""
        # A failure set directly on a future reaches C++ as a value, and DDP crashes on it. One raised in
        # a callback arrives as an error.
        ended: torch.futures.Future = torch.futures.Future()
        future = ended.then(lambda _: self.result())
        self.is_awaited = True
        resolve = partial(ended.set_result, None)
        if self.done or self._progress is None:
            self._listen(resolve)
        else:
            self._listen(partial(self._progress.call_back, resolve))
        return future

    def result(self) -> list[torch.Tensor]:
        """Wait for the operation, and return its output tensors."""
        self.wait()
        return self._outputs

    def is_completed(self) -> bool:
        """Whether it has ended, well or not."""
        return self.done

    def is_success(self) -> bool:
        """Whether it has ended without an error."""
        return self.done and self._failure is None

    def exception(self) -> Any:
        """Its error, or None."""
        return self._failure

    def source_rank(self) -> int:
        """After a `recv` from any source, the rank that sent."""
        return self.source


DONE = Work(None, [])
DONE.complete()
