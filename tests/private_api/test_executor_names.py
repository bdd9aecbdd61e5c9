"""What the loss, batch norm and loaders need of PyTorch's private API, and the executor without each name."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from support import ranks
from support.plain import X, Y, assert_as_one_process, network
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paceline
from paceline._torch import tensors
from paceline._torch.operators import mode_stacks
from paceline._torch.probe import PrivateApi
from paceline._torch.training import (
    autograd,
    batch_norm,
    compiled_frames,
    dataloader,
    fetcher,
    grad_hooks,
    numpy_rules,
    subclasses,
)
from paceline.executor.loss.joint_loss import JointLoss


def declared():
    modules = (autograd, batch_norm, compiled_frames, dataloader, fetcher, numpy_rules, subclasses, tensors)
    return [api for module in modules for api in vars(module).values() if isinstance(api, PrivateApi)]


@contextlib.contextmanager
def missing(*apis):
    with pytest.MonkeyPatch.context() as patch:
        for api in apis:
            patch.setitem(vars(api), "is_available", False)
            patch.setitem(vars(api), "problem", "a name is missing")
        yield


@pytest.fixture(params=[True, False], ids=["private", "fall-back"])
def is_private(request):
    with missing(*([] if request.param else declared())):
        yield request.param


def test_a_reductions_node_shows_whether_it_covers_the_first_dimension():
    x = torch.ones(3, 2, requires_grad=True)
    nodes = [each.grad_fn for each in (x.sum(-2), x.mean(0), x.sum(), x.sum(-1))]
    assert [(autograd.kind_of(node), autograd.reduced_rows(node)) for node in nodes] == [
        ("Sum", 3),
        ("Mean", 3),
        ("Sum", 3),
        ("Sum", None),
    ]


def test_autograds_nodes_are_counted():
    before = autograd.count_nodes()
    torch.ones(2, requires_grad=True).exp().sum()
    assert autograd.count_nodes() == before + 2


def test_a_callback_sees_the_operators_of_one_call():
    seen = []
    callback = subclasses.DispatchCallback(lambda op, args, kwargs: seen.append(op) or op(*args, **kwargs))
    x = torch.ones(2)
    assert callback.run(torch.add, (x, 1), {}).tolist() == [2, 2]
    assert seen == [torch.ops.aten.add.Tensor]
    assert tensors.base_of(x[1:]) is x


def test_functions_under_compilation_are_found_and_can_be_kept_eager():
    graphs = []

    def inner(x):
        return x.sin()

    def outer(x):
        return inner(x).cos()

    def finding():
        return compiled_frames.running()

    with compiled_frames.compilation_off():
        found = torch.compile(finding, fullgraph=True)()
    assert finding.__code__ in found.codes and found.is_full_graph and finding() is None
    with compiled_frames.kept_eager([outer.__code__]):
        torch.compile(outer, backend=lambda graph, _: graphs.append(graph.code) or graph)(torch.ones(2))
    assert ["sin" in code and "cos" not in code for code in graphs] == [True]
    assert compiled_frames.has_compiled()


def test_a_joint_loss_is_compared_as_a_float():
    torch.testing.assert_close(JointLoss(0.5), 0.5)


def test_a_backward_pass_starts_from_tensors_and_edges(is_private):
    x = torch.ones((), requires_grad=True)
    roots = [2 * x, torch.autograd.graph.get_gradient_edge(3 * x)]
    autograd.run_backward(roots, [torch.tensor(1.0), torch.tensor(10.0)])
    assert x.grad == 32


def test_a_callback_runs_at_the_end_of_the_backward_pass():
    x = torch.ones((), requires_grad=True)
    y = 2 * x
    seen = []
    y.register_hook(lambda _: autograd.after_backward(lambda: seen.append(x.grad.item())))
    y.backward()
    assert seen == [2]


def test_batch_norm_layers_are_recognised_and_found(is_private):
    layers = [nn.BatchNorm1d(2), nn.BatchNorm2d(2, affine=False), nn.SyncBatchNorm(2)]
    assert all(map(batch_norm.is_batch_norm, [*layers, nn.LazyBatchNorm3d()]))
    assert not any(map(batch_norm.is_batch_norm, [nn.InstanceNorm1d(2), nn.LayerNorm(2)]))
    assert [batch_norm.index_of_layer(layers, each.weight, each.running_mean) for each in layers] == [0, 1, 2]
    assert batch_norm.index_of_layer(layers, torch.ones(2), None) == -1


def test_a_loaders_copy_has_another_sampler(is_private):
    loader = DataLoader(range(6), 2, timeout=0)
    copied = dataloader.copy_loader(loader, batch_sampler=[[5, 0]], collate_fn=tuple, generator=None)
    assert list(copied) == [(5, 0)]
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3], [4, 5]]


def test_pinning_walks_a_batch(is_private):
    class Batch:
        def pin_memory(self):
            return "pinned"

    assert (dataloader.pin_memory({"x": Batch()})["x"] == "pinned") == is_private


def test_a_subclass_behaves_as_a_plain_tensor_while_dispatch_is_disabled():
    class Subclass(torch.Tensor):
        pass

    x = torch.ones(1).as_subclass(Subclass)
    with subclasses.dispatch_disabled():
        assert type(x + 1) is torch.Tensor
    assert type(x + 1) is Subclass


@pytest.mark.slow
def test_the_executor_trains_as_one_process_without_any_of_these_names():
    def train(is_plain, weight=None):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Linear(3, 4), nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2), nn.Flatten()
        ).double()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loader = DataLoader(
            TensorDataset(torch.randn(11, 3).double(), torch.randint(4, (11,))), 5, shuffle=True
        )
        if is_plain:
            for x, y in loader:
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()
        else:
            with paceline.ParallelExecutor(model, optimizer, kernels=False) as executor:
                for x, y in executor.batches(loader):
                    executor.step(F.cross_entropy(model(x), y), weight)
        return copy.deepcopy(model.state_dict())

    def main():
        with missing(*(api for api in declared() if api is not subclasses.SUBCLASS_DISPATCH)):
            results = [train(is_plain=False)]
        with missing(*declared(), mode_stacks.MODES):
            with pytest.raises(ValueError, match="pass the count that it is over as weight="):
                train(is_plain=False)
            return [*results, train(is_plain=False, weight="samples")]

    for results in ranks.run(main):
        torch.testing.assert_close(results, [train(is_plain=True)] * 2)


def test_a_hook_sees_the_joint_gradient_without_its_private_name_or_else_the_step_raises():
    def build():
        model = network()
        model[0].bias.requires_grad_(False)
        model[2].weight.register_hook(torch.sign)
        return model

    def main():
        with missing(grad_hooks.GRAD_HOOKS):
            assert_as_one_process(build, [(X, Y)] * 2)

    ranks.run(main)


def test_a_table_copies_its_gradient_without_these_names(is_private):
    table = paceline.Embedding("t", 1, optimizer="sgd", lr=1.0, init_scale=0, store=paceline.kvstore.create())
    table(torch.tensor([7, 7, 9])).backward(torch.tensor([[1.0], [2.0], [4.0]]))
    table.step()
    assert table.export()[1].tolist() == [[-3], [-4]]


def test_a_loaders_iterator_tells_its_sampler_and_its_batches_in_flight():
    loader = DataLoader(range(9), num_workers=1, persistent_workers=True)
    assert dataloader.reused_sampler(loader) is None
    batches = iter(loader)
    assert dataloader.reused_sampler(loader) is loader.batch_sampler
    assert dataloader.batches_in_flight(batches) == loader.prefetch_factor
    assert dataloader.batches_in_flight(iter(DataLoader(range(9)))) == 0
    assert dataloader.batches_in_flight(iter([])) is None
    assert [batch.tolist() for batch in dataloader.copy_for_trial(loader, [[5, 0]])] == [[5, 0]]


def test_a_subclass_can_tell_that_vmap_is_asking_for_its_size():
    asked = []

    def note():
        asked.append(subclasses.is_asked_by_vmap())

    class Noting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function.__name__ == "size":
                note()
            with subclasses.dispatch_disabled():
                return function(*args, **(kwargs or {}))

    x = torch.ones(2).as_subclass(Noting)
    x.size()
    torch.vmap(torch.clone)(x)
    assert asked[:2] == [False, True]


def test_a_listed_filler_is_refused_where_tensors_cannot_be_tracked():
    def main():
        model = nn.Linear(1, 1)
        executor = paceline.ParallelExecutor(model, torch.optim.SGD(model.parameters(), 0.1), kernels=False)
        with missing(subclasses.SUBCLASS_DISPATCH), pytest.raises(paceline.PacelineError, match="filler"):
            for x in list(executor.batches([torch.ones(2, 1), torch.ones(1, 1)])):
                executor.step(model(x).mean())

    ranks.run(main)
