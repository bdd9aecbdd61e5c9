"""How a process ended, in words."""

import signal


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}."
    name = {member.value: member.name for member in signal.Signals}.get(-code, f"signal {-code}")
    hint = " The system may have run out of memory." if code == -signal.SIGKILL else ""
    return f"was killed by {name}.{hint}"
