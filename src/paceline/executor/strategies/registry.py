"""The strategies, by the names that `ParallelExecutor(strategy=...)` takes."""

import pkgutil

from paceline.executor.config import require_choice
from paceline.executor.strategies.base import Strategy

# Each as `module:class` within this package. A module is imported when its strategy is first asked for.
STRATEGIES = {
    "auto": "sharded.strategy:AutoStrategy",
    "reduce": "sharded.strategy:ReduceStrategy",
    "all_reduce": "all_reduce:AllReduceStrategy",
    "parameter_server": "server.strategy:ParameterServerStrategy",
    "local_sgd": "local_sgd:LocalSgdStrategy",
}


def find_strategy(name: str) -> type[Strategy]:
    """The class of a strategy. Raises a `ValueError` that lists the names, if this is none of them."""
    require_choice("strategy", name, list(STRATEGIES))
    return pkgutil.resolve_name(f"{__package__}.{STRATEGIES[name]}")
