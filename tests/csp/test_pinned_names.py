"""The names and numbers that channels and services send to other processes, or put into pickles."""

import pickle
import pickletools
from collections import OrderedDict

import numpy as np
import pytest
import torch
from msgspec import msgpack

from paceline import CLOSED, Channel, Ragged, RemoteError, SparseRows
from paceline.csp.channels.core.refs import ChannelHandle
from paceline.csp.channels.remote.protocol import ChannelOp, RemoteCase, ReplyStatus, SelectRequest
from paceline.csp.services.protocol import CallFailure, remote_error
from paceline.values import codec

ELEMENT_TYPES = {
    "object": object,
    "NoneType": type(None),
    "bool": bool,
    "int": int,
    "float": float,
    "complex": complex,
    "str": str,
    "bytes": bytes,
    "bytearray": bytearray,
    "list": list,
    "tuple": tuple,
    "dict": dict,
    "OrderedDict": OrderedDict,
    "Tensor": torch.Tensor,
    "ndarray": np.ndarray,
    "Ragged": Ragged,
    "SparseRows": SparseRows,
    "Channel": Channel,
    "numpy.float32": np.float32,
    "torch.bfloat16": torch.bfloat16,
}
CATCHABLE_ERRORS = {
    "KeyError": KeyError,
    "IndexError": IndexError,
    "LookupError": LookupError,
    "ValueError": ValueError,
    "TypeError": TypeError,
    "AttributeError": AttributeError,
    "AssertionError": AssertionError,
    "ZeroDivisionError": ZeroDivisionError,
    "ArithmeticError": ArithmeticError,
    "FileNotFoundError": FileNotFoundError,
    "PermissionError": PermissionError,
    "NotImplementedError": NotImplementedError,
    "": RuntimeError,
}


def strings_in_pickle(value):
    return [argument for _, argument, _ in pickletools.genops(pickle.dumps(value)) if type(argument) is str]


def test_a_channel_is_sent_with_the_names_of_its_element_types():
    channel = Channel(3, type=tuple(ELEMENT_TYPES.values()))
    header, parts = codec.encode(channel)
    kind, (_, _, capacity, (_, *names), address, _, _) = msgpack.decode(header)
    assert (kind, capacity, names) == ("channel", 3, list(ELEMENT_TYPES))
    assert address.startswith("tcp://")
    assert codec.view(header, parts) == channel


def test_the_remote_protocol_keeps_its_numbers():
    ops = (
        ChannelOp.JOIN,
        ChannelOp.LEAVE,
        ChannelOp.PIN,
        ChannelOp.CLOSE,
        ChannelOp.PUT_BACK,
        ChannelOp.CANCEL,
        ChannelOp.CLEAN_EXIT,
    )
    assert ops == tuple(range(7))
    assert (
        ReplyStatus.NOT_DONE,
        ReplyStatus.DONE,
        ReplyStatus.DRAINED,
        ReplyStatus.REFUSED,
        ReplyStatus.FAILED,
    ) == (
        0,
        1,
        2,
        3,
        4,
    )


def test_a_remote_case_is_sent_as_an_array():
    handle = ChannelHandle("0" * 32, 1, ("int",), "tcp://127.0.0.1:1", (7,), 9)
    sent = msgpack.encode(SelectRequest(5, [RemoteCase(handle, b"header", 2)], 0.5))
    fields = ["0" * 32, 1, ["int"], "tcp://127.0.0.1:1", [7], 9]
    assert msgpack.decode(sent) == ["Choose", 5, [[fields, b"header", 2]], 0.5]


@pytest.mark.parametrize(("name", "kind"), CATCHABLE_ERRORS.items())
def test_a_service_sends_each_error_under_its_name(name, kind):
    assert CallFailure.of(0, kind("why")).kind == name
    error = remote_error(name, "why")
    assert isinstance(error, RemoteError) and isinstance(error, kind)


def test_pickles_refer_to_names_that_do_not_move():
    assert strings_in_pickle(CLOSED)[:2] == ["paceline.csp.channels.messages", "Closed"]
    assert strings_in_pickle(remote_error("", "why"))[:2] == [
        "paceline.csp.services.protocol",
        "remote_error",
    ]
