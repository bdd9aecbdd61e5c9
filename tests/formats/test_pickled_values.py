"""The value classes that users put in `torch.save` stay where such files look for them."""

import pickle

import pytest

import paceline


@pytest.mark.parametrize(
    ("module", "kind"),
    [
        ("paceline.values.ragged", paceline.Ragged),
        ("paceline.values.sparse_rows", paceline.SparseRows),
        ("paceline.store.states", paceline.kvstore.State),
    ],
)
def test_a_pickle_of_an_earlier_release_finds_its_class(module, kind):
    assert pickle.loads(f"c{module}\n{kind.__name__}\n.".encode()) is kind
