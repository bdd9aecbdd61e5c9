"""Records when operations ran, for summaries and for Perfetto."""

import threading
import time
from collections import defaultdict, deque
from typing import Any

SPANS_KEPT = 10_000


class Timeline:
    """The total time of each operation since the start, in `seconds`, and the latest spans."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._spans: deque[tuple[str, float, float, int]] = deque(maxlen=SPANS_KEPT)

    def record(self, name: str, start: float, end: float) -> None:
        """Note a span of `time.perf_counter` on the current thread."""
        self.seconds[name] += end - start
        self._spans.append((name, start, end, threading.get_ident()))

    def events(self, process: int, label: str) -> list[dict[str, Any]]:
        """The spans as Chrome trace events. They are in wall-clock time, which lines processes up."""
        offset = time.time() - time.perf_counter()
        thread_numbers = {threading.get_ident(): 0}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "pid": process, "args": {"name": label}}
        ]
        for name, start, end, thread in list(self._spans):
            event = {
                "ph": "X",
                "name": name,
                "pid": process,
                "tid": thread_numbers.setdefault(thread, len(thread_numbers)),
                "ts": (start + offset) * 1e6,
                "dur": (end - start) * 1e6,
            }
            events.append(event)
        return events
