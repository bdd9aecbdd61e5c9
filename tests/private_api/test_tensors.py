import pytest
import torch

from paceline._torch import tensors
from paceline._torch.probe import PrivateApi


@pytest.fixture(params=[True, False], ids=["private", "fall-back"])
def is_private(request, monkeypatch):
    for api in vars(tensors).values():
        if isinstance(api, PrivateApi) and not request.param:
            monkeypatch.setitem(vars(api), "is_available", False)
    return request.param


def test_no_change_in_place_is_missed(is_private):
    tensor = torch.zeros(4)
    before = tensors.version(tensor), tensors.versions([tensor])
    assert ((tensors.version(tensor), tensors.versions([tensor])) == before) == is_private
    tensor[:2].add_(1)
    assert tensors.version(tensor) != before[0]
    assert tensors.versions([tensor]) != before[1]


def test_copy_all(is_private):
    targets = [torch.zeros(2), torch.zeros(1, dtype=torch.float64)]
    tensors.copy_all(targets, [torch.tensor([1.0, 2.0]), torch.tensor([3.0])])
    assert [target.tolist() for target in targets] == [[1, 2], [3]]


def test_sparse_parts_add_up_to_the_tensor(is_private):
    sparse = torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 4.0], (3,), check_invariants=True)
    indices, values = tensors.sparse_parts(sparse)
    assert len(values) == (3 if is_private else 2)
    assert torch.zeros(3).index_add_(0, indices[0], values).tolist() == [2, 0, 5]


def test_no_alias_is_missed(is_private):
    tensor = torch.zeros(4)
    view_of_a_lost_base = torch.zeros(4)[:2]
    assert tensors.may_have_aliases(tensor) != is_private
    assert tensors.may_have_aliases(view_of_a_lost_base) != is_private
    for make in (tensor.detach, lambda: tensor[1:], tensor.numpy):
        alias = make()
        assert tensors.may_have_aliases(tensor)
        del alias
