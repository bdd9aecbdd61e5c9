"""PyTorch's table of rendezvous handlers. Its public API can add a URL scheme, but not extend one."""

from collections.abc import Callable, Iterator
from datetime import timedelta
from urllib.parse import urlsplit

from paceline._torch.probe import PrivateApi

HANDLERS = PrivateApi(
    'Joining a Slurm step in `init_process_group("paceline")`, without `paceline.init()`,',
    "torch.distributed.rendezvous:_rendezvous_handlers",
)


def before_env_rendezvous(prepare: Callable[[timedelta | None], None]) -> None:
    """Have `prepare(timeout)` run before each `env://` rendezvous that needs `RANK` and `WORLD_SIZE`.

    It does not run if the program passes a rank or a size itself, nor if PyTorch lacks the table.
    """
    if not HANDLERS.is_available:
        return
    from torch.distributed.rendezvous import _rendezvous_handlers

    original = _rendezvous_handlers["env"]

    def handler(url: str, **options: timedelta) -> Iterator:
        if not urlsplit(url).query:  # PyTorch puts the program's own rank and size in the query.
            prepare(options.get("timeout"))
        return original(url, **options)

    _rendezvous_handlers["env"] = handler
