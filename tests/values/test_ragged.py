"""`Ragged` against nested Python lists."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from paceline import Ragged


def listed(value):
    return [listed(each) for each in value] if isinstance(value, Ragged) else value.tolist()


def test_indices_and_slices_act_as_on_lists():
    rng, numbers = random.Random(0), itertools.count()

    def make(depth):
        return [make(depth - 1) for _ in range(rng.randrange(5))] if depth else next(numbers)

    for depth in [1, 2, 3] * 15:
        lists = flat = make(depth + 1)
        lengths = []
        for _ in range(depth):
            lengths.append([len(each) for each in flat])
            flat = [item for each in flat for item in each]
        ragged = Ragged.from_lengths(torch.tensor(flat), lengths)
        assert listed(ragged) == lists and ragged.lengths.tolist() == lengths[0]
        assert listed(Ragged.from_padded(ragged.to_padded(-1), lengths)) == lists
        assert [listed(ragged[-1 - at]) for at in range(len(lists))] == lists[::-1]
        for _ in range(6):
            cut = slice(*rng.choices([None, *range(-5, 6)], k=2), rng.choice([None, 2, -1]))
            assert listed(ragged[cut]) == lists[cut]
        with pytest.raises(IndexError):
            ragged[len(lists)]


def test_padded_and_nested_tensors_and_their_gradients():
    values = torch.randn(5, 2, requires_grad=True)
    ragged, members = Ragged(values, np.array([0, 2, 2, 5], np.int32)), list(values.split([2, 0, 3]))
    assert torch.equal(ragged.to_padded(7), pad_sequence(members, batch_first=True, padding_value=7))
    assert all(map(torch.equal, ragged.to_nested().unbind(), members))
    assert listed(Ragged.from_nested(ragged.to_nested())) == listed(ragged)
    inner = torch.nested.nested_tensor_from_jagged(values, torch.tensor([2, 2, 4]))
    assert listed(Ragged.from_nested(inner)) == [[], values[2:4].tolist()]
    assert [each.tolist() for each in ragged] == [each.tolist() for each in members] and not list(ragged[:0])
    assert ragged.to(torch.float64).values.dtype is torch.float64
    ragged.to_padded().sum().backward()
    assert (values.grad == 1).all()


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: Ragged(torch.ones(3), [0, 2]), ValueError, "to the 3 rows of values, not from 0 to 2"),
        (lambda: Ragged(torch.ones(3), [1, 3]), ValueError, "from 1 to 3"),
        (lambda: Ragged(torch.ones(3), []), ValueError, "not be empty"),
        (lambda: Ragged(torch.ones(3), [0, 4, 3]), ValueError, "must not decrease"),
        (lambda: Ragged(torch.ones(3), [[0, 3], [0, 1, 3]]), ValueError, "2 sequences of the next level"),
        (lambda: Ragged(torch.ones(3), [0.0, 3.0]), TypeError, "integers"),
        (lambda: Ragged([1], [0, 1]), TypeError, "must be a tensor"),
        (lambda: Ragged.from_lengths(torch.ones(3), [4, -1]), ValueError, "negative"),
        (lambda: Ragged.from_padded(torch.ones(2, 3), [1, 4]), ValueError, "do not fit"),
        (lambda: Ragged.from_nested(torch.ones(2)), TypeError, "torch.nested"),
        (lambda: Ragged(torch.ones(1), [[0, 1], [0, 1]]).to_nested(), ValueError, "one level"),
    ],
)
def test_bad_arguments(make, error, words):
    with pytest.raises(error, match=words):
        make()
