"""A watcher takes shares of any form, and leaves the rest of PyTorch working."""

import gc
import multiprocessing
import threading
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.watching import Recorder, watching
from torch import nn
from torch.utils.checkpoint import checkpoint

from paceline import Ragged
from paceline.executor import watch
from paceline.executor.data.tracked_tensor import TrackedTensor
from paceline.executor.watch import Kind, Watcher
from paceline.executor.watch.rules.call import RULES

N = 4


def owners(watcher, tensor):
    return np.squeeze(watcher.owners_of(tensor)).tolist()


def test_shares_of_any_form_are_marked():
    share = types.SimpleNamespace(
        fields={"x": torch.ones(3, 5), "nodes": torch.ones(7, 5)},
        targets=[{"boxes": torch.ones(count, 4)} for count in (3, 0, 1)],
        ids=Ragged.from_lengths(torch.arange(4), [1, 0, 3]),
    )
    with watching(share, 3) as watcher:
        assert owners(watcher, share.fields["x"]) == [0, 1, 2]
        assert owners(watcher, share.fields["nodes"]) == -1
        assert [owners(watcher, target["boxes"]) for target in share.targets] == [0, 1, 2]
        assert owners(watcher, share.ids.values) == [0, 2, 2, 2]
        assert len(share.targets).scaling.degree == len(share.ids).scaling.degree == 1


def test_two_fields_are_not_taken_for_two_samples():
    share = [torch.ones(2, 3), torch.ones(2, 3)]
    with watching(share, 2) as watcher:
        assert owners(watcher, share[0] + share[1]) == [0, 1]
        assert type(len(share)) is int


@pytest.mark.parametrize("dim", [0, 1])
def test_time_major_tensors_are_marked_with_or_without_dim(dim):
    share = torch.ones(7, N, 3), torch.ones(N)
    with watching(share, N, dim) as watcher:
        assert watcher.owners_of(share[0][..., 0] * share[1]).tolist() == [[0, 1, 2, 3]]


def test_the_data_that_a_share_views_stays_common():
    data = torch.ones(9, 3)
    with watching(share := data[:N], N) as watcher:
        assert watcher.kind_of(share.sum()) is Kind.SUMMED
        assert watcher.kind_of(data.sum()) is Kind.COMMON


def test_shares_of_other_sizes_may_be_joined_and_taken_apart():
    labelled, unlabelled, model = torch.ones(2, 3), torch.ones(N, 3), nn.Linear(3, 3)
    with watching(labelled, 2) as watcher:
        watcher.mark_batch(unlabelled, N)
        out = model(torch.cat([labelled, unlabelled]))
        loss = out[: len(labelled)].mean() + out[len(labelled) :].square().mean()
    watcher.note_loss(loss)
    assert watcher.find_violation(loss, model) is watcher.find_role_by_position(model) is None


def test_a_tensor_made_of_a_shares_strings_has_rows():
    texts = ["a", "bb", "ccc"]
    with watching({"texts": texts}, 3) as watcher:
        assert not watcher.has_seen_rows
        assert owners(watcher, torch.tensor([[len(text), 0] for text in texts]) + 1) == [0, 1, 2]
        assert watcher.has_seen_rows


def test_rows_that_a_mask_has_chosen_are_selected():
    x = torch.ones(N, 3)
    with watching(x, N) as watcher:
        assert watcher.is_selected(x[x > 0].mean())
        assert watcher.is_selected(x[torch.where(x[:, 0] > 0)] * 2)
        assert not watcher.is_selected(x.where(x > 0, 0).mean())


def test_paceline_declares_what_it_computes_unwatched():
    x = torch.ones(N, 3)
    with watching(x, N) as watcher:
        with watch.unwatched():
            wider, total = x.repeat(1, 2), x.sum()
        watch.declare_like(wider, x)
        doubled = x * 2
        watch.declare_common(doubled)
        assert watch.active() is watcher
    assert watch.active() is None
    assert owners(watcher, wider) == [0, 1, 2, 3]
    assert watcher.kind_of(total) is watcher.kind_of(doubled) is Kind.COMMON
    assert watcher.recorder.sums == []


def test_tags_last_while_it_is_stopped_and_keep_no_tensor_alive():
    x = torch.ones(N, 3)
    with watching(x, N) as watcher:
        doubled = x * 2
        watcher.stop()
        watcher.stop()
        x.sum()
        watcher.start()
        watcher.start()
        doubled.mean()
        storage = weakref.ref(doubled.untyped_storage())
        del doubled
        gc.collect()
        assert storage() is None
    assert watcher.recorder.sums == ["mean"]


def is_inert(x):
    return watch.active() is None and type(len(x)) is type(x.shape[0]) is int


def test_other_threads_and_forked_children_are_not_watched():
    x, answers = torch.ones(N), []
    with watching(x, N):
        thread = threading.Thread(target=lambda: answers.append(is_inert(x)))
        child = multiprocessing.get_context("fork").Process(target=lambda: exit(not is_inert(x)))
        for each in (thread, child):
            each.start()
            each.join()
    assert answers == [True]
    assert child.exitcode == 0


def test_a_rule_that_fails_leaves_the_owners_unknown():
    x = torch.ones(N, 3)
    watcher = Watcher(Recorder())
    RULES["linalg_cross"] = lambda call: 1 / 0
    watcher.mark_batch(x, N)
    watcher.start()
    try:
        assert watcher.kind_of(torch.linalg.cross(x, x).sum()) is Kind.SUMMED
    finally:
        watcher.stop()
        del RULES["linalg_cross"]


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Subclass(torch.Tensor):
    pass


def autocast(model, x):
    with torch.autocast("cpu"):
        return model(x).float()


def with_a_teacher(model, x):
    with torch.inference_mode():
        target = model(x.reshape(len(x), -1)).softmax(1).T.contiguous().T
    return model(x) * target.clone()


def nested(model, x):
    rows = torch.nested.as_nested_tensor(
        [row.expand(index + 1, 3) for index, row in enumerate(x)], layout=torch.jagged
    )
    return model(rows).values()


def through_numpy(model, x):
    return model(torch.from_numpy(x.numpy() * 2))


def out_arguments(model, x):
    result = torch.empty(0)
    torch.mul(x, 2, out=result)
    return model(result.unsqueeze_(0).transpose_(0, 1).squeeze_(1))


FEATURES = {
    "autocast": autocast,
    "inference mode": with_a_teacher,
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "reentrant checkpoint": lambda model, x: checkpoint(
        model, x.clone().requires_grad_(), use_reentrant=True
    ),
    "autograd function": lambda model, x: Doubling.apply(model(x)),
    "vmap": lambda model, x: torch.vmap(lambda row: model(row).view(row.shape[0], len(row) // 3))(x),
    "jacobians": lambda model, x: torch.vmap(torch.func.jacrev(lambda row: model(row).tanh()))(x),
    "functional grad": lambda model, x: torch.func.grad(lambda rows: model(rows).tanh().sum())(x),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (torch.ones_like(x),))[1],
    "sparse": lambda model, x: torch.sparse.mm(x.to_sparse(), model.weight),
    "compressed sparse": lambda model, x: x.to_sparse_csr() @ model.weight,
    "nested": nested,
    "subclass": lambda model, x: model(x.as_subclass(Subclass)).as_subclass(torch.Tensor),
    "tracked": lambda model, x: model(x.as_subclass(TrackedTensor)),
    "distributions": lambda model, x: torch.distributions.Normal(model(x), 1.0).log_prob(x),
    "complex": lambda model, x: torch.view_as_real(torch.fft.fft(model(x))),
    "numpy": through_numpy,
    "out arguments": out_arguments,
    "empty": lambda model, x: F.pad(model(x[x[:, 0] > 99]).view(-1, 3, 1).flatten(1), (0, 0, 1, 0)),
    "cond": pytest.param(
        lambda model, x: torch.cond(model.bias[0] > 0, torch.sin, torch.cos, (model(x),)),
        marks=pytest.mark.slow,
    ),
    "script": lambda model, x: torch.jit.script(model)(x),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("forward", FEATURES.values(), ids=FEATURES)
def test_pytorchs_features_give_the_same_loss_and_gradient(forward):
    torch.manual_seed(0)
    model, x = nn.Linear(3, 3), torch.randn(N, 3)
    expected = forward(model, x).square().mean()
    expected.backward()
    gradient = model.weight.grad
    model.zero_grad()
    with watching(x, N) as watcher:
        loss = forward(model, x).square().mean()
        loss.backward()
    torch.testing.assert_close((loss, model.weight.grad), (expected, gradient))
    assert watcher.kind_of(loss) is Kind.SUMMED
    assert watcher.find_violation(loss, model) is None


def test_a_view_of_the_shares_size_leaves_a_buffer_common():
    x, model = torch.ones(N, 3), nn.Module()
    model.register_buffer("labels", torch.ones(N))
    with watching(x, N) as watcher:
        assert watcher.kind_of(model.labels[: len(x)].view(-1)) is Kind.ROWS
    assert watcher.find_violation(None, model) is None
