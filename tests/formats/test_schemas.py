"""The tags and field names that reach a disk or a socket, pinned so that no rename can change them."""

import ast
import importlib
from pathlib import Path

import msgspec
import pytest

import paceline
from paceline.errors import PacelineError, PeerError
from paceline.store.protocol import EncodedError, SpecMismatch, TableHeader

PACKAGE = Path(paceline.__file__).parent
PINNED = Path(__file__).with_name("schemas.txt")
SOURCES = [path for path in PACKAGE.rglob("*.py") if "msgspec" in path.read_text()]


def subclasses(base):
    for kind in base.__subclasses__():
        yield kind
        yield from subclasses(kind)


def schema(kind):
    """A message as `package layout tag: fields`. It holds no name of a class or a module."""
    config = kind.__struct_config__
    layout = "array" if config.array_like else "map"
    tag = "untagged" if config.tag is None else f"{config.tag_field}={config.tag!r}"
    return " ".join([kind.__module__.split(".")[1], layout, f"{tag}:", *kind.__struct_encode_fields__])


def test_every_message_has_its_pinned_tag_and_fields():
    for path in SOURCES:
        importlib.import_module(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
    ours = {kind for kind in subclasses(msgspec.Struct) if kind.__module__.startswith("paceline.")}
    messages = [kind for kind in ours if kind.__struct_fields__ or kind.__struct_config__.tag is not None]
    pinned = [line for line in PINNED.read_text().splitlines() if not line.startswith("#")]
    assert sorted(map(schema, messages)) == sorted(pinned)


def test_no_tag_derives_from_a_class_name():
    classes = [
        node
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
    ]
    tags = [(node.name, word.value) for node in classes for word in node.keywords if word.arg == "tag"]
    assert tags
    assert [name for name, tag in tags if type(getattr(tag, "value", None)) not in (str, int)] == []


@pytest.mark.parametrize(
    ("name", "kind"),
    {
        "Misfit": SpecMismatch,
        "PeerError": PeerError,
        "KeyError": KeyError,
        "TypeError": TypeError,
        "ValueError": ValueError,
        "MemoryError": MemoryError,
        "PacelineError": PacelineError,
    }.items(),
)
def test_a_server_stores_each_error_under_its_pinned_name(name, kind):
    stored = msgspec.msgpack.encode(EncodedError.of(kind("why")))
    assert msgspec.msgpack.decode(stored) == [name, "why", None]
    error = msgspec.msgpack.decode(stored, type=EncodedError).error()
    assert (type(error), error.args) == (kind, ("why",))


def test_a_saved_table_keeps_the_names_of_its_header():
    # These are stored by their Python names, although the header travels as an array.
    names = ("rows", "candidates", "seed", "scale", "optimizer", "states", "initial", "step")
    assert TableHeader.__struct_fields__ == names
