"""Tracebacks as users see them: from their own code on."""

import traceback
from collections.abc import Callable


def format_traceback(error: BaseException, is_hidden: Callable[[str], bool]) -> str:
    """The traceback of `error`, without the outermost frames whose modules' names satisfy `is_hidden`.

    The text can be encoded as UTF-8, even if a file's name cannot.
    """
    frames = error.__traceback__
    while frames and is_hidden(str(frames.tb_frame.f_globals.get("__name__"))):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return text.encode(errors="backslashreplace").decode()
