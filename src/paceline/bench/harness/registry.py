"""The registry of benchmarks, and the choice of cases by the words of a command line."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

Item = TypeVar("Item")
Function = TypeVar("Function", bound=Callable[..., Any])

Row = dict[str, Any]  # One result, as `--json` stores it.


class NoSuchCase(Exception):
    """A word on the command line is in no case's name."""


class Registry(Generic[Item]):
    """Named items, which the modules of one package add as they are imported."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._items: dict[str, Item] = {}

    def add(self, name: str, item: Item) -> None:
        """Register an item under a name that no other has."""
        if name in self._items:
            raise ValueError(f"{self._package} registers {name!r} twice.")
        self._items[name] = item

    def load(self) -> dict[str, Item]:
        """Import every module of the package, and return all items by name."""
        for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
            importlib.import_module(f"{self._package}.{module.name}")
        return self._items


class Benchmark(NamedTuple):
    """A subcommand of `paceline bench`, and its default number of repetitions."""

    function: Callable[..., list[Row]]
    repetitions: int


BENCHMARKS = Registry[Benchmark]("paceline.bench.cases")


def benchmark(repetitions: int = 9) -> Callable[[Function], Function]:
    """Register a function as the subcommand of its name. Its docstring is the command's help.

    The function takes a `Runner` and then the options that its `click` decorators declare, and returns its
    rows. The command adds `--turns`, `--json` and `--plot`.

    Args:
        repetitions: The default of `--turns`.
    """

    def register(function: Function) -> Function:
        BENCHMARKS.add(function.__name__, Benchmark(function, repetitions))
        return function

    return register


def matches(name: str, words: Sequence[str]) -> bool:
    """Whether one of `words` is in `name`, in any letter case."""
    return any(word.lower() in name.lower() for word in words)


def matching(items: Mapping[str, Item], words: Sequence[str]) -> dict[str, Item]:
    """The items that have one of `words` in their names. With no words, all of them.

    Raises:
        NoSuchCase: A word is in no name.
    """
    for word in words:
        if not any(matches(name, [word]) for name in items):
            raise NoSuchCase("\n  ".join([f"No case has {word!r} in its name. There are:", *items]))
    return {name: item for name, item in items.items() if not words or matches(name, words)}


def without(items: Mapping[str, Item], words: Sequence[str]) -> dict[str, Item]:
    """The items that have none of `words` in their names."""
    return {name: item for name, item in items.items() if not matches(name, words)}
