"""Keys: the ints and strings by which endpoints, stores and tables name their values."""

import operator
from typing import Any

Key = int | str
MAX_KEY_BYTES = 4096


def checked_key(key: Any) -> Key:
    """A user's key as a plain `int` or `str`, of no subclass.

    Raises:
        TypeError: It is neither, or it is a bool.
        ValueError: It is longer than `MAX_KEY_BYTES`, or does not fit in a signed 64-bit int.
    """
    if isinstance(key, str):
        encoded = key.encode()
        if len(encoded) > MAX_KEY_BYTES:
            raise ValueError(f"A key has at most {MAX_KEY_BYTES} bytes, not {len(encoded)}.")
        return encoded.decode()
    if isinstance(key, bool) or not hasattr(key, "__index__"):
        raise TypeError(f"A key is an int or a string, not {type(key).__name__}.")
    number = operator.index(key)
    if not -(1 << 63) <= number < 1 << 63:
        raise ValueError(f"An int key must fit in 64 bits, and {number} does not.")
    return number
