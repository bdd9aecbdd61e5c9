"""No architecture of transformers is refused, unless it reads padding, and each trains as in one process."""

import pytest
import torch
from support import architectures, ranks
from support.watching import watching
from torch import nn
from torch.utils.data import DataLoader

import paceline
from paceline.executor.watch import Kind

pytest.importorskip("transformers")

BALANCING = ["scatter_add_", "sum", "sum"] * 2
# The last sums of each step. Any before them decide control flow, such as whether a mask is all true.
SUMS = {
    "distilbert": ["nll_loss_forward", "nll_loss_forward"],
    **dict.fromkeys(["mixtral", "qwen2_moe", "olmoe", "granitemoe"], ("nll_loss_forward", *BALANCING)),
    **dict.fromkeys(["deit", "vit_mae"], ("sum", "sum")),
    **dict.fromkeys(["wav2vec2", "wavlm"], ("mean",)),
    "segformer": ["nll_loss2d_forward"],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_the_loss_is_a_function_of_sums(name):
    model, samples, collate = architectures.build(name)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):  # The executor would run it on the joint batch.
            module.eval()
    expected = list(SUMS.get(name, ["nll_loss_forward"]))
    for size in (1, 2, 3, 4):
        batch = collate(samples[:size])
        with watching(batch, size) as watcher:
            loss = model(**batch).loss
        watcher.note_loss(loss)
        assert (watcher.find_violation(loss, model) or watcher.find_role_by_position(model)) is None
        assert watcher.kind_of(loss) is Kind.SUMMED
        assert watcher.recorder.sums[-len(expected) :] == expected


def train(name, is_parallel):
    """The losses and the state after three steps, of which the last has a shorter batch."""
    model, samples, collate = architectures.build(name, samples=17)
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    loader = DataLoader(samples, 7, collate_fn=collate)
    losses = []
    if is_parallel:
        with paceline.ParallelExecutor(model, optimizer) as executor:

            def epoch(data):
                return [float(executor.step(model(**batch).loss)) for batch in executor.batches(data)]

            if name in architectures.READING_PADDING:
                with pytest.raises(paceline.PacelineError, match=r"pass iter\(loader\)"):
                    epoch(loader)
                loader = iter(loader)
            losses = epoch(loader)
    else:
        for batch in loader:
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return {"losses": torch.tensor(losses), **model.state_dict()}


def differences(names):
    """For each architecture that does not train as in one process, why."""
    found = {}
    for name in names:
        try:
            torch.testing.assert_close(train(name, True), train(name, False), rtol=1e-3, atol=1e-4)
        except (AssertionError, paceline.PacelineError, pytest.fail.Exception) as error:
            found[name] = str(error)[:400]
    return found


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, 3])
def test_each_trains_as_in_one_process(workers):
    assert ranks.run(differences, list(architectures.ARCHITECTURES), ranks=workers) == [{}] * workers
