"""The walk over nested values."""

from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType

from paceline.util import tree

Pair = namedtuple("Pair", "first second")


@dataclass
class Record:
    values: object


NESTED = [Pair(1, (2,)), UserDict(a=Record(3)), {"b": None}]


def test_leaves_come_depth_first_with_their_paths():
    paths = ["x[0][0]", "x[0][1][0]", "x[1]['a'].values", "x[2]['b']"]
    assert list(tree.leaves(NESTED)) == [1, 2, 3, None]
    assert list(tree.leaves_with_paths(NESTED, "x")) == list(zip(paths, [1, 2, 3, None], strict=True))


def test_mapping_keeps_the_containers_types_and_leaves_the_original_alone():
    mapped = tree.map_leaves(str, NESTED)
    assert mapped == [Pair("1", ("2",)), UserDict(a=Record("3")), {"b": "None"}]
    assert list(map(type, mapped)) == [Pair, UserDict, dict]
    assert NESTED[1]["a"] == Record(3)
    assert tree.map_leaves(str, MappingProxyType({"a": 1})) == {"a": "1"}


def test_is_leaf_stops_the_walk():
    def is_record(value):
        return isinstance(value, Record)

    assert list(tree.leaves(NESTED, is_record)) == [1, 2, Record(3), None]
    assert tree.map_leaves(type, [Record(3), Record], is_record) == [Record, type]
