"""Programs as CUDA graphs, and what else reaches a GPU."""

import copy

import pytest
import torch
from click.testing import CliRunner
from support import gpus
from torch import nn

import paceline
from paceline import PacelineError, Program, gpu
from paceline._torch import tensors
from paceline.cli import main


def _warmed_up(module, examples):
    module(*examples)
    return module


@pytest.fixture(params=gpus.DEVICES)
def device(request, monkeypatch):
    if request.param == "cpu":
        gpus.stand_in(monkeypatch.setattr)
        monkeypatch.setattr(gpu, "graphed", _warmed_up)
    return request.param


def test_a_graph_trains_as_its_module_and_refuses_what_it_cannot_replay(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2)).to(device)
    plain, batches = copy.deepcopy(model), torch.randn(3, 5, 4, device=device)
    graph = Program.capture(model, batches[0]).cuda_graph(batches[0])
    outputs = {graph: [], plain: []}
    for x in batches:
        for run, kept in outputs.items():
            kept.append(run(x))
            kept[-1].square().mean().backward()
    torch.testing.assert_close(*outputs.values())
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))
    stale, _ = graph(x), graph(x)
    with pytest.raises(PacelineError, match="one call's activations"):
        stale.sum().backward()
    with pytest.raises(ValueError, match="shapes"):
        graph(x[:4])
    with torch.no_grad(), pytest.raises(ValueError, match="Grad mode"):
        graph(x)
    model[0].bias.data = model[0].bias.data.clone()
    with pytest.raises(ValueError, match="weights' memory"):
        graph(x)


def test_an_inputs_gradient_outlives_the_next_replay(device, monkeypatch):
    if device == "cpu":  # As a replay does, give every gradient in the same memory.
        memory = torch.zeros(3)

        def replay(x):
            (x := x.view_as(x)).register_hook(lambda gradient: memory.copy_(gradient).detach())
            return (x.tanh(),)

        monkeypatch.setattr(gpu, "graphed", lambda *_: replay)
    inputs = [torch.full([3], value, device=device, requires_grad=True) for value in (0.0, 1.0)]
    graph = Program.capture(nn.Tanh(), inputs[0]).cuda_graph(inputs[0])
    for x in inputs:
        graph(x).sum().backward()
    torch.testing.assert_close([x.grad for x in inputs], [1 - x.tanh().square() for x in inputs])


class Nested(nn.Module):
    def forward(self, x):
        return {"twice": (y := 2 * x), "more": [y + 1, y], "nothing": None}


def test_a_graph_gives_the_modules_structure(device):
    x = torch.ones(3, device=device)
    with torch.no_grad():
        torch.testing.assert_close(Program.capture(Nested(), x).cuda_graph(x)(3 * x), Nested()(3 * x))


class Reading(nn.Module):
    def forward(self, x):
        return x * x.sum().item()


def test_a_step_that_the_host_waits_for_is_refused(device):
    x = torch.ones(3, device=device)
    with pytest.raises(ValueError, match="host must wait"):
        Program.capture(Reading(), x).cuda_graph(x)


@pytest.mark.parametrize("has_version_counter", [True, False])
def test_only_a_program_that_changes_an_input_is_refused_for_that(device, monkeypatch, has_version_counter):
    monkeypatch.setitem(vars(tensors.VERSION_COUNTER), "is_available", has_version_counter)
    x = torch.ones(3, device=device)
    with torch.no_grad():
        Program.capture(nn.ReLU(), x).cuda_graph(x)
        with pytest.raises(ValueError, match="changes an input in place"):
            Program.capture(nn.ReLU(inplace=True), x).cuda_graph(x)


def test_without_a_gpu_graphs_and_the_benchmark_are_refused(monkeypatch):
    monkeypatch.setattr(gpu, "count", lambda: 0)
    with pytest.raises(ValueError, match="on a GPU"):
        Program.capture(nn.ReLU(), x := torch.ones(3)).cuda_graph(x)
    assert "sees no GPU" in CliRunner().invoke(main, ["bench", "gpu"]).output


@pytest.mark.parametrize("device", gpus.DEVICES[1:])
def test_channels_and_tables_take_tensors_from_a_gpu(device):
    channel, ids = paceline.Channel(1), torch.tensor([3, 5, 3])
    channel.send(ids.to(device))
    assert channel.recv().equal(ids)
    table = paceline.Embedding("on a gpu", 4, optimizer="sgd", lr=1.0)
    (before := table(ids.to(device))).sum().backward()
    table.step()
    assert before.is_cuda
    torch.testing.assert_close(table(ids), before.cpu() - torch.tensor([[2.0], [1.0], [2.0]]))
