"""The arguments and results of steps and blocks.

Each is a *tree* of lists, tuples and dicts, whose leaves are constants and `ValueRef`s. The functions
here do their own walking: `util.tree` also looks for dataclasses, and would slow down loading and calling.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ValueRef:
    """Refers to an input of the block, or to the value of one of its steps."""

    name: str

    def __repr__(self) -> str:
        return self.name


class AttributeDict(dict):
    """Stands for a result of the model's own class. It can be read by key, by attribute or by position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The result has {', '.join(map(str, self))}, and no {name}.")
        return self[name]

    def __missing__(self, position: Any) -> Any:
        if isinstance(position, int | slice):
            return tuple(self.values())[position]
        raise KeyError(position)


def referenced_names(tree: Any) -> list[str]:
    """The name of each `ValueRef` in `tree`, in order and with repetitions."""
    if isinstance(tree, ValueRef):
        return [tree.name]
    if isinstance(tree, dict):
        tree = tree.values()
    elif not isinstance(tree, (list, tuple)):
        return []
    names = []
    for item in tree:
        names += referenced_names(item)
    return names


def substitute(tree: Any, value_of: Callable[[str], Any]) -> Any:
    """A copy of `tree` with `value_of(name)` in place of each `ValueRef`."""
    if isinstance(tree, dict):
        return type(tree)({key: substitute(item, value_of) for key, item in tree.items()})
    if isinstance(tree, list | tuple):
        return type(tree)([substitute(item, value_of) for item in tree])
    return value_of(tree.name) if isinstance(tree, ValueRef) else tree


def match(tree: Any, given: Any, path: str) -> Iterator[Any]:
    """What `given` has in the place of each `ValueRef` of `tree`. Errors call it `path`.

    Raises:
        TypeError: Its containers are not those of `tree`.
        ValueError: Its constants are not.
    """
    if isinstance(tree, ValueRef):
        yield given
    elif isinstance(tree, dict):
        if not isinstance(given, Mapping) or given.keys() != tree.keys():
            raise TypeError(f"{path} must be a dict with the keys {list(tree)}, as at the capture.")
        for key, item in tree.items():
            yield from match(item, given[key], f"{path}[{key!r}]")
    elif isinstance(tree, list | tuple):
        if not isinstance(given, list | tuple) or len(given) != len(tree):
            raise TypeError(f"{path} must be a list or tuple of {len(tree)}, as at the capture.")
        for index, item in enumerate(tree):
            yield from match(item, given[index], f"{path}[{index}]")
    elif type(given) is not type(tree) or given != tree:
        raise ValueError(f"{path} was fixed at {tree!r} by the capture, and cannot be {given!r:.80}.")
