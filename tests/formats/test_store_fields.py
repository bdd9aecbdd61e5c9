"""The store's dict keys that reach a file or `paceline status --json`, pinned against renames."""

import pytest
import torch
from support.stores import TIMEOUT, connect, servers

from paceline import kvstore
from paceline.kernels.optim.base import MAX_STATE_BUFFERS
from paceline.store import protocol
from paceline.store.client.status import status
from paceline.store.persistence.records import read_records
from paceline.wire.address import Address

PIECE_FIELDS = {"key", "start", "values", "optimizer", "step", "planes"}


@pytest.fixture
def store():
    with kvstore.create() as store:
        store.init("w", torch.zeros(2, 3))
        store.set_optimizer("sgd", lr=0.5, momentum=0.9)
        store.push("w", torch.ones(2, 3))
        yield store


def test_a_keys_optimizer_state_has_its_pinned_fields():
    assert kvstore.State._fields == ("optimizer", "step", "planes")


def test_the_protocol_carries_all_the_state_buffers_that_a_rule_may_have():
    assert protocol.MAX_STATE_BUFFERS == MAX_STATE_BUFFERS == 3


def test_a_state_dict_has_its_pinned_fields(store):
    state = store.state_dict()
    assert state.keys() == {"outline", "pieces", "own"}
    assert state["outline"].keys() == {"keys", "rules"}
    assert state["outline"]["keys"] == [("w", "float32", (2, 3))]
    assert [piece.keys() for piece in state["pieces"]] == [PIECE_FIELDS]


def test_a_file_of_optimizer_states_has_its_pinned_fields(store, tmp_path):
    store.save_optimizer_states(tmp_path / "states")
    outline, piece = read_records(tmp_path / "states", "optimizer states")
    assert outline.keys() == {"keys", "rules", "overrides"}
    assert piece.keys() == PIECE_FIELDS


def test_a_servers_status_has_its_pinned_fields():
    with servers() as addresses, connect(addresses):
        report = status(Address.parse(addresses[0]), 0, TIMEOUT)
    rates = {"pushes", "pulls", "bytes_in", "bytes_out"}
    staleness = {"async_pushes", "total_staleness", "most_staleness", "mean_staleness", "most_lead"}
    contents = {"keys", "value_bytes", "state_bytes", "clients"}
    health = {"address", "health", "problems", "is_durable", "seconds", "per_second"}
    assert report.keys() == rates | staleness | contents | health
    assert report["per_second"].keys() == rates
