"""Waiting for something that another thread or process does."""

import time


def eventually(condition, seconds=30):
    """The first true result of `condition()`. The test fails if there is none within `seconds`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition did not hold within {seconds} s"
        time.sleep(0.002)
    return result
