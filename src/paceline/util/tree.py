"""Walks nested values: lists, tuples, named tuples, mappings and dataclasses. Anything else is a leaf.

Unlike PyTorch's pytrees, a class needs no registration, and each leaf has a path that errors can show.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

IsLeaf = Callable[[Any], bool]


def leaves(tree: Any, is_leaf: IsLeaf | None = None) -> Iterator[Any]:
    """The leaves of `tree`, depth first. A container for which `is_leaf` is true is not entered."""
    children = None if is_leaf and is_leaf(tree) else _children(tree)
    if children is None:
        yield tree
        return
    for child in children.values():
        yield from leaves(child, is_leaf)


def leaves_with_paths(tree: Any, root: str, is_leaf: IsLeaf | None = None) -> Iterator[tuple[str, Any]]:
    """Like `leaves`, each with its path as Python would write it: `root[0]['ids'].values`."""
    children = None if is_leaf and is_leaf(tree) else _children(tree)
    if children is None:
        yield root, tree
        return
    has_items = isinstance(tree, list | tuple | Mapping)
    for key, child in children.items():
        path = f"{root}[{key!r}]" if has_items else f"{root}.{key}"
        yield from leaves_with_paths(child, path, is_leaf)


def map_leaves(function: Callable[[Any], Any], tree: Any, is_leaf: IsLeaf | None = None) -> Any:
    """A copy of `tree` with `function(leaf)` in place of each leaf.

    Containers keep their types, except that a read-only mapping becomes a dict.
    """
    children = None if is_leaf and is_leaf(tree) else _children(tree)
    if children is None:
        return function(tree)
    return _rebuild(tree, {key: map_leaves(function, child, is_leaf) for key, child in children.items()})


def _children(value: Any) -> Mapping[Any, Any] | None:
    """What a container holds, by index, key or field name. None for a leaf."""
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    return None


def _rebuild(container: Any, children: dict[Any, Any]) -> Any:
    """A container like this one, which holds `children`."""
    if isinstance(container, (list, tuple)):
        if hasattr(container, "_fields"):
            return type(container)(*children.values())
        return type(container)(list(children.values()))
    if type(container) is dict:
        return children
    if isinstance(container, MutableMapping):
        rebuilt = copy.copy(container)  # Its attributes stay, such as a tokenizer's encodings.
        for key, child in children.items():
            rebuilt[key] = child
        return rebuilt
    if isinstance(container, Mapping):
        return children
    return dataclasses.replace(container, **children)
