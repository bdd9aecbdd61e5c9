import pytest
import torch

from paceline.bench.models import MODELS


@pytest.mark.parametrize("name", MODELS)
def test_a_step_moves_every_parameter(name):
    torch.manual_seed(0)
    workload = MODELS[name]()
    batch = workload.batch(1, torch.Generator().manual_seed(0))
    before = [parameter.detach().clone() for parameter in workload.model.parameters()]
    loss = workload.loss(workload.model, batch)
    loss.backward()
    for optimizer in workload.optimizers(fused=True):
        optimizer.step()
    assert loss.isfinite()
    assert not any(old.equal(new) for old, new in zip(before, workload.model.parameters(), strict=True))
    assert len(workload.batch(2, torch.Generator().manual_seed(0))[0]) // len(batch[0]) == 2


def test_graphs_never_repeat_their_sizes():
    workload = MODELS["gnn"]()
    batches = [workload.batch(1, torch.Generator().manual_seed(0)) for _ in range(10)]
    assert len({(len(nodes), edges.shape[1]) for nodes, edges, _ in batches}) == 10
