"""How many workers and servers a launcher may start, and how many workers it starts by default."""

from paceline.cluster import cores

MAX_WORKERS = 1024
MAX_SERVERS = 256
MAX_HOSTS = 4096
MAX_RESTARTS = 10**9
_MAX_DEFAULT_WORKERS = 8


def count_workers(requested: int | None, capacity: int | None = None) -> int:
    """The number of workers to start: the one requested, or else the default.

    Args:
        requested: What the user asked for, if anything.
        capacity: How many would fit on a cluster. Without it, the default is for this host: one worker a
            GPU, or else one a core.

    Raises:
        ValueError: The number is out of range.
    """
    workers = _default_workers(capacity) if requested is None else requested
    _check_count("workers", workers, 1, MAX_WORKERS)
    return workers


def check_servers(servers: int) -> None:
    """Raise `ValueError` unless a launcher can start that many servers."""
    _check_count("servers", servers, 0, MAX_SERVERS)


def _default_workers(capacity: int | None) -> int:
    from paceline import gpu  # It loads torch, which `paceline --help` must not.

    if capacity is not None:
        return min(max(capacity, 1), _MAX_DEFAULT_WORKERS)
    return gpu.count() or min(cores.usable(), _MAX_DEFAULT_WORKERS)


def _check_count(name: str, count: int, minimum: int, maximum: int) -> None:
    if not isinstance(count, int) or not minimum <= count <= maximum:
        raise ValueError(f"{name} must be a whole number from {minimum} to {maximum}, but is {count!r}.")
