"""When operations ran: totals for all time, and the latest spans for a trace."""

import threading
import time
from collections import defaultdict, deque
from typing import Any

SPANS_KEPT = 10_000


class Timeline:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._spans: deque[tuple[str, float, float, int]] = deque(maxlen=SPANS_KEPT)

    def record(self, name: str, start: float, end: float) -> None:
        """Note a span of `time.perf_counter`."""
        self.seconds[name] += end - start
        self._spans.append((name, start, end, threading.get_ident()))

    def events(self, process: int, label: str) -> list[dict[str, Any]]:
        """The spans as Chrome trace events, which Perfetto opens. The wall clock lines processes up."""
        offset, threads = time.time() - time.perf_counter(), {threading.get_ident(): 0}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "pid": process, "args": {"name": label}}
        ]
        for name, start, end, thread in list(self._spans):
            span = {"ts": (start + offset) * 1e6, "dur": (end - start) * 1e6}
            events.append(
                {
                    "ph": "X",
                    "name": name,
                    "pid": process,
                    "tid": threads.setdefault(thread, len(threads)),
                    **span,
                }
            )
        return events
