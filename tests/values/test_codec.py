"""Values come back exactly, and anything else is refused with one kind of error."""

import collections
import enum
import random
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from msgspec.msgpack import Ext
from msgspec.msgpack import decode as unpack
from msgspec.msgpack import encode as pack
from support.values import described, random_value, received

from paceline import Ragged, SparseRows
from paceline.values import codec, format, recycling
from paceline.values.codec import CodecError


def test_random_values_come_back_exactly():
    rng = random.Random(0)
    for _ in range(2500):
        value = random_value(rng)
        message = codec.encode(value)
        assert described(received(*message)) == described(codec.view(*message)) == described(value)


@pytest.mark.parametrize("odd", [7, 0.5, True, -(2**63) - 1, 2**64, (1,), np.float64(2), "é" * 5000])
def test_long_lists_of_numbers_come_back_exactly(odd):
    for value in [*range(40), odd], (odd, *[0.25] * 40), dict(enumerate([*range(40), odd])):
        assert described(received(*codec.encode(value))) == described(value)


def test_lazy_views_and_parameters_arrive_as_their_values():
    z = torch.tensor([1 + 2j])
    sent = [z.conj(), z.conj().imag, torch.nn.Parameter(torch.ones(2)), torch.ones(1, requires_grad=True) * 3]
    got = received(*codec.encode(sent))
    assert [each.tolist() for each in got] == [[1 - 2j], [-2], [1, 1], [3]]
    assert not any(each.requires_grad for each in got)


def test_encode_and_view_copy_nothing_and_prepare_shares_nothing():
    tensor, array = torch.zeros(2, 3, dtype=torch.bfloat16), np.zeros((2, 2))
    message = codec.encode([tensor, array])
    views, copies = codec.view(*message), received(*message)
    tensor += 1
    array += 1
    assert [each.sum() for each in views] == [6, 4] and [each.sum() for each in copies] == [0, 0]


def test_view_copies_what_it_cannot_use_in_place():
    header, [part] = codec.encode(torch.arange(4.0))
    for memory in memoryview(bytes(part)), memoryview(bytearray(b"x" + part))[1:]:
        got = codec.view(header, [memory]).add_(1)
        assert got.tolist() == [1, 2, 3, 4] and got.data_ptr() % 4 == 0 and memory == part


def test_memory_is_used_again_only_when_nothing_refers_to_it():
    for make in torch.full, np.full:
        kept = received(*codec.encode(make((300, 500), 1.0)))[7]
        for _ in range(3):
            received(*codec.encode(make((300, 500), 2.0)))
        assert (kept == 1).all()
    recycling.fresh(1 << 20)[:4] = b"mark"
    assert recycling.fresh(1 << 20)[:4] == b"mark"
    held = [recycling.fresh(50 << 20) for _ in range(8)]
    held.clear()
    assert 0 < sum(map(len, recycling._idle.values())) <= recycling.MAX_IDLE_BYTES


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({1}, "value: it is of type set"),
        ([0, {"a": (1, len)}], "value[1]['a'][1]: it is of type builtin"),
        ({frozenset(): 1}, "value's key frozenset()"),
        ([np.array([None])], "value[0]: it is an array of dtype object"),
        (np.zeros(1, "i4,i4"), "an array of dtype"),
        (np.ma.array([1]), "MaskedArray"),
        (torch.eye(2).to_sparse(), "SparseRows.from_sparse"),
        (torch.empty(1, device="meta"), "meta"),
        (collections.namedtuple("Pair", "a b")(1, 2), "Pair"),
        (enum.IntEnum("Colour", "red").red, "Colour"),
    ],
)
def test_what_cannot_travel_is_named(value, words):
    with pytest.raises(TypeError, match=re.escape(words)):
        codec.encode(value)


def test_limits_hold_for_senders(monkeypatch):
    cycle = {"a": [1]}
    cycle["a"].append(cycle)
    deep = 0
    for _ in range(codec.MAX_NESTING):
        deep = [deep]
    assert received(*codec.encode(deep)) == deep
    monkeypatch.setattr(format, "MAX_PARTS", 2)
    for value, words in [
        (cycle, r"contains itself, as it does at value\['a'\]\[1\]"),
        ([deep], "nested more than 100"),
        ([b"x" * 4000] * 5000, "limit is 16,777,216"),
        (torch.zeros(1).expand(1 << 40), "limit is 68,719,476,736"),
        (np.broadcast_to(0, 1 << 40), "limit is 68,719,476,736"),
        (torch.zeros([1] * 65), "65 dimensions"),
        ([torch.zeros(1)] * 3, "3 tensors"),
    ]:
        with pytest.raises(ValueError, match=words):
            codec.encode(value)


BAD_MESSAGES = [
    (b"", [], "not MessagePack"),
    (b"\x01\x01", [], "not MessagePack"),
    (b"\xdd\xff\xff\xff\xff", [], "not MessagePack"),
    (b"\x91" * 100_000, [], "not MessagePack"),
    (bytes(codec.MAX_HEADER_BYTES + 1), [], "limit is 16,777,216"),
    (b"\x92\xa4list" * 101 + b"\x00", [], "nested more than"),
    (pack({"a": 1}), [], "names no kind"),
    (pack(["list", Ext(1, b"")]), [], "names no kind"),
    (pack(["pickle", b""]), [], "'pickle' is not a kind"),
    (pack(["dict", 1]), [], "cannot have 1 members"),
    (pack(1), [4], "0 parts, not 1"),
    (pack(["tensor", "float32", [2]]), [1 << 50], "8 bytes in part 0"),
    (pack(["tensor", "float32", [1 << 40]]), [1 << 42], "limit is 68,719,476,736"),
    (pack(["tensor", "float32", [-1, -1]]), [4], "other than sizes"),
    (pack(["tensor", "float32", [1] * 65]), [4], "65 dimensions"),
    (pack(["tensor", "qint8", [1]]), [1], "'qint8' is not"),
    (pack(["array", "|O8", [1]]), [8], "is not a known array dtype"),
    (pack(["bytes", -1]), [-1], "lacks its length"),
]


def test_bad_headers_are_refused_before_anything_is_allocated(monkeypatch):
    monkeypatch.setattr("paceline.values.decoding.fresh", pytest.fail)
    for header, lengths, words in BAD_MESSAGES:
        with pytest.raises(CodecError, match=words):
            codec.prepare(header, lengths)


def test_bad_contents_are_refused():
    ids, rows = ["tensor", "int64", [1]], ["tensor", "uint8", [1]]
    for tree, parts, words in [
        (["str", 1], [b"\xff"], "utf-8"),
        (["array", "<U1", [1]], [b"\xff" * 4], "outside Unicode"),
        (["dict", ["list"], 1], [], "unhashable"),
        (["bytearray", 1 << 40], [], "expected bytes"),
        (["tensor", "int8", [0, 1 << 62, 1 << 62]], [b""], "overflow"),
        (["sparse_rows", ["tuple", ids, rows, 5]], [(5).to_bytes(8, "little"), b"a"], "Row id 5"),
        (["ragged", ["tuple", rows, ids]], [b"a", bytes(8)], "offsets must run"),
    ]:
        with pytest.raises(CodecError, match=words):
            received(pack(tree), parts)


def test_mutated_messages_give_a_value_or_a_codec_error():
    rng, outcomes = random.Random(1), collections.Counter()
    for _ in range(600):
        header, parts = codec.encode(random_value(rng))
        for _ in range(12):
            pieces = [bytearray(piece) for piece in (header, *parts)]
            piece = pieces[0] if rng.random() < 0.7 else rng.choice(pieces)
            at = rng.randrange(len(piece) + 1)
            piece[at : at + rng.choice([0, 1, 1, 1, 4])] = rng.randbytes(rng.choice([0, 1, 1, 1, 4]))
            try:
                value = received(bytes(pieces[0]), pieces[1:])
            except CodecError:
                outcomes["refused"] += 1
            else:
                outcomes["accepted"] += 1
                codec.encode(value)
    assert min(outcomes["refused"], outcomes["accepted"]) > 500


def test_a_registered_type_travels():
    class Point:
        def __init__(self, place):
            self.place = place

    codec.register(Point, "test point", lambda point: point.place, Point)
    [got] = received(*codec.encode([Point(torch.ones(2))]))
    assert type(got) is Point and got.place.tolist() == [1, 1]
    with pytest.raises(ValueError, match="already has"):
        codec.register(set, "tensor", list, set)


def test_the_codec_needs_no_numba():
    code = "import sys, paceline.values.codec; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("name", "value"),
    {
        "list": [],
        "tuple": (),
        "dict": {},
        "str": "x" * 5000,
        "bytes": bytes(5000),
        "tensor": torch.ones(1),
        "array": np.ones(1),
        "int": 1 << 70,
        "complex": 1j,
        "bytearray": bytearray(),
        "ordered_dict": collections.OrderedDict(),
        "scalar": np.float32(1),
        "size": torch.Size([1]),
        "dtype": torch.int8,
        "ragged": Ragged(torch.ones(1), [0, 1]),
        "sparse_rows": SparseRows([0], torch.ones(1), 1),
    }.items(),
    ids=lambda each: type(each).__name__,
)
def test_each_kind_of_value_is_sent_under_its_pinned_name(name, value):
    header, _ = codec.encode(value)
    assert unpack(header)[0] == name
