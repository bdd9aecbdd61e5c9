"""Intercepts the draws of NumPy's global generator and of `random`, and the seeding of all three libraries.

Their functions are replaced in every module that has one, so `from random import random` is covered.
Generators that the program has made are left alone.
"""

import contextlib
import functools
import logging
import pkgutil
import random
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch

from paceline._torch.training.numpy_rules import freeze_numpy_rules
from paceline.executor.draws.seeds import SEEDS
from paceline.rng import STREAMS

logger = logging.getLogger(__name__)

_PYTHON_DRAWS = (
    "random uniform triangular randint randrange choice choices sample getrandbits gauss normalvariate "
    "lognormvariate expovariate vonmisesvariate gammavariate betavariate paretovariate weibullvariate"
)
_NUMPY_DRAWS = (
    "beta binomial chisquare choice dirichlet exponential f gamma geometric gumbel hypergeometric laplace "
    "logistic lognormal logseries multinomial multivariate_normal negative_binomial noncentral_chisquare "
    "noncentral_f normal pareto poisson power rand randint randn random random_integers random_sample "
    "rayleigh standard_cauchy standard_exponential standard_gamma standard_normal standard_t triangular "
    "uniform vonmises wald weibull zipf"
)
_VECTOR_DRAWS = ("dirichlet", "multinomial", "multivariate_normal")  # A whole vector counts as one number.

_own_python = random.random
_own_numpy = np.random.random_sample
_common_python = random.Random()
_common_numpy = np.random.RandomState()


class _Replacement:
    """Stands in for a library's function. Outside a loop's body it is that function.

    It also equals it, so that Numba and `torch.compile` find it in their tables, and pickles as it.

    Args:
        path: Where the function is, in the form of `pkgutil.resolve_name`.
        in_body: Is called in its place in a loop's body, with this object before the arguments.
    """

    def __init__(self, path: str, in_body: Callable[..., Any]) -> None:
        self.original = self.__wrapped__ = pkgutil.resolve_name(path)
        self.name = path.partition(":")[2]
        self.__doc__ = self.original.__doc__
        self._for_dynamo = (self.original,)  # It takes a method that is an attribute for one of this object.
        self._path = path
        self._in_body = in_body

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._for_dynamo[0](*arguments, **options)
        if not STREAMS.is_in_body():
            return self.original(*arguments, **options)
        return self._in_body(self, *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other == self.original

    def __hash__(self) -> int:
        return hash(self.original)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._path,)


@contextlib.contextmanager
def replaced() -> Iterator[None]:
    """A block in which the functions are replaced."""
    logger.debug("Replacing the functions of random and numpy.random, and torch.manual_seed.")
    freeze_numpy_rules()
    replacements = [
        *(_Replacement(f"random:{name}", _draw_python) for name in _PYTHON_DRAWS.split()),
        *(_Replacement(f"numpy.random:{name}", draw_numpy) for name in _NUMPY_DRAWS.split()),
        _Replacement("random:seed", functools.partial(_set_state, "random", True)),
        _Replacement("random:setstate", functools.partial(_set_state, "random", False)),
        _Replacement("numpy.random:seed", functools.partial(_set_state, "numpy", True)),
        _Replacement("numpy.random:set_state", functools.partial(_set_state, "numpy", False)),
        _Replacement("torch:manual_seed", _seed_torch),
        _Replacement("torch.random:manual_seed", _seed_torch),  # Dynamo wraps only the other name.
    ]
    _rebind({id(each.original): each for each in replacements})
    try:
        yield
    finally:
        _rebind({id(each): each.original for each in replacements})


def _rebind(new_values: dict[int, Any]) -> None:
    """Replace the global variables of all other modules whose values have one of these `id`s."""
    for module in list(sys.modules.values()):
        if not issubclass(type(module), ModuleType) or module is sys.modules[__name__]:
            continue
        variables = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module.
        if not new_values.keys().isdisjoint(map(id, list(variables.values()))):
            for name, value in list(variables.items()):
                if id(value) in new_values:
                    variables[name] = new_values[id(value)]


def _draw_python(function: _Replacement, *arguments: Any, **options: Any) -> Any:
    count = 1
    if function.name in ("choices", "sample"):
        count = options.get("k", arguments[1] if function.name == "sample" and len(arguments) > 1 else 1)
    seed = SEEDS.choose("random", (), _own_python) if count == 1 else None
    if seed is None:
        return function.original(*arguments, **options)
    _common_python.seed(seed)
    return getattr(_common_python, function.name)(*arguments, **options)


def draw_numpy(function: _Replacement, *arguments: Any, **options: Any) -> Any:
    """A draw in a loop's body. This rank's own stream draws first, which tells the shape."""
    own = function.original(*arguments, **options)
    shape = own.shape if isinstance(own, np.ndarray) else ()
    seed = SEEDS.choose("numpy", shape[:-1] if function.name in _VECTOR_DRAWS else shape, _own_numpy)
    if seed is None:
        return own
    _common_numpy.seed(seed)
    return getattr(_common_numpy, function.name)(*arguments, **options)


def _set_state(library: str, is_seed: bool, function: _Replacement, *arguments: Any, **options: Any) -> None:
    """Seed a generator, or give it an earlier state, which is taken to end a seeded stretch."""
    function.original(*arguments, **options)
    SEEDS.note_seeding(library, lambda: is_seed)


def _seed_torch(function: _Replacement, *arguments: Any, **options: Any) -> torch.Generator:
    generator = function.original(*arguments, **options)
    seed = generator.initial_seed()
    SEEDS.note_seeding("torch", lambda: generator.initial_seed() == seed)  # `fork_rng` undoes it.
    return generator
