"""The object through which a `DataLoader`, or its worker, loads and collates a map-style data set."""

import pkgutil
from collections.abc import Callable
from typing import Any

from paceline._torch.probe import PrivateApi

_FETCHER = "torch.utils.data._utils.fetch:_MapDatasetFetcher"
MAP_FETCHER = PrivateApi(
    "Seeding each sample's augmentation in paceline check",
    _FETCHER,
    probe=lambda: pkgutil.resolve_name(_FETCHER)([], True, list, False).collate_fn,
)


def wrap_fetchers(wrap: Callable[[Any, Any], tuple[Any, Any]]) -> None:
    """From now on, loaders use `wrap(dataset, collate_fn)` in place of those two, if PyTorch allows it."""
    if not MAP_FETCHER.is_available:
        return
    fetcher_class = pkgutil.resolve_name(_FETCHER)
    initialize = fetcher_class.__init__

    def initialize_and_wrap(fetcher: Any, *arguments: Any, **options: Any) -> None:
        initialize(fetcher, *arguments, **options)
        fetcher.dataset, fetcher.collate_fn = wrap(fetcher.dataset, fetcher.collate_fn)

    fetcher_class.__init__ = initialize_and_wrap
