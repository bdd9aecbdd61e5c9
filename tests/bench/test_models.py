import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from paceline.bench.models import catalog, flops, pretrained
from paceline.bench.models.pretrained import MAX_TOKENS, PRETRAINED, TextWorkload, lengths
from paceline.bench.models.workloads import SYNTHETIC, Workload


def test_every_model_can_be_named():
    assert {*catalog.ALL_MODELS, "tiny"} == {*SYNTHETIC, *PRETRAINED}
    assert set(catalog.PRETRAINED_MODELS) == set(PRETRAINED)


@pytest.mark.slow
@pytest.mark.parametrize("name", SYNTHETIC)
def test_a_step_moves_every_parameter(name):
    torch.manual_seed(0)
    workload = SYNTHETIC[name]()
    batch = workload.shares(0, [0], 1)
    if name in ("resnet18", "mobilenet", "unet"):
        batch = tuple(part[:1] for part in batch)
    before = [parameter.detach().clone() for parameter in workload.model.parameters()]
    loss = workload.loss(workload.model, batch)
    loss.backward()
    for optimizer in workload.optimizers(fused=True):
        optimizer.step()
    assert loss.isfinite()
    assert not any(old.equal(new) for old, new in zip(before, workload.model.parameters(), strict=True))


def test_resnet18_is_the_standard_one():
    assert sum(parameter.numel() for parameter in SYNTHETIC["resnet18"]().model.parameters()) == 11_689_512


@pytest.mark.parametrize("name", ["small-mlp", "gnn"])
def test_one_process_takes_the_shares_of_all_workers(name):
    workload = SYNTHETIC[name]()
    outputs = [workload.model(*workload.shares(3, ranks, 2)[:-1]) for ranks in ([0], [1], [0, 1])]
    assert not outputs[0].equal(outputs[1])
    torch.testing.assert_close(torch.cat(outputs[:2]), outputs[2])


def test_graphs_differ_in_size():
    workload = SYNTHETIC["gnn"]()
    batches = [workload.shares(step, [0], 1) for step in range(10)]
    assert len({(len(nodes), edges.shape[1]) for nodes, edges, _ in batches}) == 10


@pytest.fixture(scope="module")
def text():
    """The pretrained workloads' paragraphs, with a token for each word, and a tiny Llama."""
    from transformers import LlamaConfig, LlamaForCausalLM

    def collate(samples):
        fills = {"input_ids": 0, "attention_mask": 0, "labels": -100}
        return {
            name: pad_sequence([torch.tensor(sample[name]) for sample in samples], True, fill)
            for name, fill in fills.items()
        }

    config = LlamaConfig(
        vocab_size=20, hidden_size=8, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    texts = [[len(word) % 20 for word in each.split()[:MAX_TOKENS]] for each in pretrained.paragraphs()]
    return TextWorkload(LlamaForCausalLM(config), pretrained.continuations(texts), collate, 4)


def test_only_an_answer_has_labels():
    short, long = pretrained.answers([[1, 2], [3] * 128, [4] * 128])
    assert short["input_ids"] == [1, 2] + [3] * 126 and short["labels"] == [-100] * 2 + [3] * 126
    assert long["input_ids"] == [3] * 64 + [4] * 64 and long["labels"] == [-100] * 64 + [4] * 64


def test_a_grouped_batch_has_as_many_tokens_and_little_padding(text):
    for step in (0, 1, 10_000):
        joint, grouped = lengths(text.joint_batch(step, 2)), lengths(text.grouped_batch(step, 2))
        assert len(joint) == len(grouped) == 8
        assert sum(grouped) == pytest.approx(sum(joint), rel=0.1)
        assert 8 * max(grouped) < 1.2 * sum(grouped)


def test_the_warm_up_starts_short_and_then_reaches_the_greatest_length(text):
    first, second = (lengths(text.warm_up_batch(step, 2)) for step in (0, 1))
    assert len(first) == len(second) == 8 and max(first) < 10
    assert max(second[:4]) == max(second[4:]) == MAX_TOKENS


def test_operations_are_those_of_the_samples_without_padding(text):
    alone = [flops._count(text, text.collate([sample])) for sample in text.joint_batch(1, 2)]
    assert flops.counter(text, 2)(1) == pytest.approx(sum(alone))


@pytest.mark.parametrize(
    ("model", "shape", "forward"),
    [
        (torch.nn.Linear(5, 7), (3, 5), 2 * 3 * 5 * 7),
        (torch.nn.Conv2d(8, 4, 3, groups=2), (3, 8, 4, 4), 2 * (3 * 4 * 2 * 2) * (4 * 9)),
    ],
)
def test_operations_of_a_layer(model, shape, forward):
    workload = Workload(model, lambda _: (torch.ones(shape),), lambda model, batch: model(*batch).sum())
    assert flops.counter(workload, 2)(0) == 2 * 2 * forward  # Two workers; no gradient of the input.
