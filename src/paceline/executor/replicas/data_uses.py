"""Notes the lines that use a parameter's `.data`, through which it changes with no new version.

Such a change may be too small for a sampled digest. But a line that runs at every step, as a moving average
does, must not cost a full comparison each time: so each line gets one at first, and ever more seldom.
"""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from paceline.kernels.overrides import counted
from paceline.util.callsite import SourceLine, is_runtime

logger = logging.getLogger(__name__)

Line = tuple[str, int]  # Its file and its number.

_MAX_PERIOD = 256  # Steps.

_DATA: Any = Tensor.data
_collecting: dict[int, set[Line]] = {}


class DataUses:
    """The lines that have used `.data` since one executor's last step. It notes none until `start`."""

    def __init__(self) -> None:
        self._used: set[Line] = set()
        self._latest: set[Line] = set()  # The program's own, as `are_due` has last found them.
        self._schedule: dict[Line, tuple[int, int]] = {}  # Each one's next step, and its period.
        self._stack = contextlib.ExitStack()
        self._resumes_at: int | None = None

    def start(self) -> None:
        """Note uses from now on."""
        self._resumes_at = None
        self._stack.enter_context(_data_replaced())
        _collecting[id(self)] = self._used
        self._stack.callback(_collecting.pop, id(self))

    def close(self) -> None:
        """Note no more uses."""
        self._resumes_at = None
        self._stack.close()

    def are_due(self, step: int) -> bool:
        """Whether a line has run since the last call, and a full comparison is due for it."""
        if self._resumes_at is not None:
            if step >= self._resumes_at:
                self.start()
            return False
        if not (self._used or self._latest):
            return False
        earlier = self._latest
        self._latest = {line for line in tuple(self._used) if not is_runtime(line[0])}
        self._used.clear()
        due = [line for line in self._latest if step >= self._schedule.get(line, (0, 0))[0]]
        for line in due:
            _, period = self._schedule.get(line, (0, 0))
            self._schedule[line] = step + period, min(2 * period + 1, _MAX_PERIOD)
        if self._latest and self._latest == earlier and not due:  # Noting them costs a small model 2%.
            self.close()
            self._resumes_at = min(self._schedule[line][0] for line in earlier) - 1
        return bool(due)

    def describe(self) -> list[str]:
        """The latest lines, as errors name them."""
        return [str(SourceLine(*line)) for line in sorted(self._latest)]


@counted
@contextlib.contextmanager
def _data_replaced() -> Iterator[None]:
    logger.debug("Replacing torch.nn.Parameter.data, to know when to compare parameters.")
    nn.Parameter.data = property(_noting(_DATA.__get__), _noting(_DATA.__set__))  # type: ignore[assignment]
    try:
        yield
    finally:
        del nn.Parameter.data


def _noting(access: Callable[..., Any]) -> Callable[..., Any]:
    """A getter or a setter that notes the line which calls it."""

    def run(*arguments: Tensor) -> Any:
        if not is_dynamo_compiling():
            frame = sys._getframe(1)
            for used in _collecting.values():
                used.add((frame.f_code.co_filename, frame.f_lineno))
        return access(*arguments)

    return run
