"""A step that depends on how far its share is padded is refused, and one that masks its padding is not."""

import pytest
import torch
import torch.nn.functional as F
from support import ranks
from support.one_process import check, outcome
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

GENERATOR = torch.Generator().manual_seed(0)
LENGTHS = [3, 14, 7, 2, 20, 9, 4, 12, 5, 17, 3, 8]
IDS = [torch.randint(1, 9, (length,), generator=GENERATOR) for length in LENGTHS * 2]
WORDS, POSITIONS, KERNEL = (
    torch.randn(*shape, generator=GENERATOR).double() for shape in [(9, 4), (20, 4), (4, 4, 3)]
)


def right(samples):
    return pad_sequence(samples, batch_first=True)


def left(samples):
    return pad_sequence(samples, batch_first=True, padding_side="left")


def embed(model, ids, is_zero=False):
    """Embeddings that need a gradient, and are or are not zero for padding."""
    table = WORDS * model.weight.sum()
    return F.embedding(ids, table * (torch.arange(9) > 0)[:, None] if is_zero else table)


def recurrent(**options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return torch.nn.GRU(4, 4, batch_first=True, **options).double().requires_grad_(False)


def convolve(x):
    return F.conv1d(x.mT, KERNEL, KERNEL[0, :, 0], (1,), (1,), (1,))


def masked_mean(x, ids):
    return (x * (ids > 0)[..., None]).sum(1) / (ids > 0).sum(1, keepdim=True)


def packed(model, ids):
    lengths = (ids > 0).sum(1)
    states, _ = recurrent()(pack_padded_sequence(embed(model, ids), lengths, True, False))
    return masked_mean(pad_packed_sequence(states, True)[0], ids)


def carried(model, ids):
    x, state = embed(model, ids, is_zero=True), 0
    for position in range(ids.shape[1]):
        keep = (ids[:, position, None] > 0).double()
        state = keep * (state + x[:, position] + 1).tanh() + (1 - keep) * state
    return state


def attended(model, ids):
    x = embed(model, ids)
    return (x.sum(2).masked_fill(ids == 0, -1e9).softmax(1)[..., None] * x).sum(1)


def by_token(model, ids, **options):
    return F.cross_entropy(model(embed(model, ids, True)).flatten(0, 1), (ids % 3).flatten(), **options)


def ratio(model, ids):
    mask = (ids > 0).double()
    return (model(embed(model, ids)).square().sum(2) * mask).mean() / mask.mean()


def by_word(model, ids, layer):
    """Gives `layer` a row for each position, as for the letters of each word or the frames of a video."""
    rows = embed(model, ids).flatten(0, 1)[..., None] * KERNEL[0, :, 0]
    return masked_mean(layer(rows).reshape(*ids.shape, 4), ids)


def with_end_token(samples):
    """Each sample ends in the padding value, and has a class."""
    return right([F.pad(ids, (0, 1)) for ids in samples]), torch.stack([ids[0] % 2 for ids in samples])


def at_end_token(model, batch):
    ids, _ = batch
    return recurrent()(embed(model, ids))[0][torch.arange(len(ids)), (ids > 0).sum(1)]


def logged(model, ids):
    ids.double().add(1).mean()  # As for a statistic that is only printed.
    return embed(model, ids, is_zero=True).mean(1)


MASKING = {
    "recurrent within words": lambda model, ids: by_word(model, ids, lambda rows: recurrent()(rows)[1]),
    "norm within frames": lambda model, ids: by_word(model, ids, lambda rows: F.group_norm(rows, 2)[..., 0]),
    "masked mean": lambda model, ids: masked_mean(embed(model, ids), ids),
    "sum of zeros": lambda model, ids: embed(model, ids, is_zero=True).sum(1),
    "first state": lambda model, ids: recurrent()(embed(model, ids))[0][:, 1],
    "masked convolution": lambda model, ids: masked_mean(convolve(embed(model, ids, True)).mT, ids),
    "packed": packed,
    "carried": carried,
    "attended": attended,
    "ignored labels": lambda model, ids: by_token(model, ids, ignore_index=0),
    "ratio of means": ratio,
}
READING = {
    "last state": lambda model, ids: recurrent()(embed(model, ids))[0][:, -1],
    "last state after zeros": lambda model, ids: recurrent()(embed(model, ids, True))[0][:, -1],
    "final state": lambda model, ids: recurrent()(embed(model, ids, True))[1][0],
    "backwards": lambda model, ids: recurrent(bidirectional=True)(embed(model, ids, True))[0][:, 0, 4:],
    "mean": lambda model, ids: embed(model, ids, is_zero=True).mean(1),
    "mean after a mask": lambda model, ids: (embed(model, ids) * (ids > 0)[..., None]).mean(1),
    "mean, beside another": logged,
    "all labels": by_token,
    "convolution": lambda model, ids: convolve(embed(model, ids, True)).relu().sum(2),
    "group norm": lambda model, ids: F.group_norm(embed(model, ids, True).mT, 2)[..., 0],
}


def absolute(model, ids):
    return masked_mean(embed(model, ids) + POSITIONS[: ids.shape[1]], ids)


def training(pool, collate=right, wrap=lambda loader: loader):
    def program(trainer, model):
        before = model.weight.detach().clone()
        for ids in trainer.batches(wrap(DataLoader(IDS, 12, collate_fn=collate))):
            pooled = pool(model, ids)
            try:
                trainer.step(model(pooled).tanh().square().mean() if pooled.dim() else pooled)
            except RuntimeError:
                assert model.weight.equal(before)
                raise
        return ()

    return program


@pytest.mark.slow
def test_a_step_that_reads_padding_is_refused_before_its_update_and_exact_on_whole_batches():
    reading = {name: (pool, right) for name, pool in READING.items()} | {"on the left": (absolute, left)}
    equal = {name: training(pool) for name, pool in MASKING.items()}
    equal |= {"on the right": training(absolute), "left, masked": training(attended, left)}
    equal["end token"] = training(at_end_token, with_end_token)
    equal |= {f"{name}, whole": training(*case, wrap=iter) for name, case in reading.items()}
    check(equal, {name: (training(*case), "pass iter(loader)") for name, case in reading.items()}, size=2)


def test_rounding_in_bfloat16_is_not_taken_for_a_reading_of_padding():
    def renormalised(model, ids):
        x = embed(model, ids).bfloat16()
        weights = x.sum(2).softmax(1) * (ids > 0)
        return ((weights / weights.sum(1, keepdim=True))[..., None] * x).sum(1).double()

    def last(model, ids):
        return embed(model, ids).bfloat16()[:, -1].double()

    def under_autocast(pool):
        return torch.autocast("cpu", torch.bfloat16)(pool)

    def main():
        return [outcome(training(under_autocast(pool))) for pool in (renormalised, last)]

    for masked, reading in ranks.run(main):
        assert not isinstance(masked, str), masked
        assert "pass iter(loader)" in reading


def evaluation(pool, wrap=lambda loader: loader, as_number=False):
    def program(trainer, model):
        results = []
        with torch.no_grad():
            for ids in trainer.batches(wrap(DataLoader(IDS, 12, collate_fn=right))):
                scores = model(pool(model, ids))
                results.append(trainer.sum(scores.sum().item()) if as_number else trainer.fetch(scores))
        return results

    return program


def with_no_grad_inside(trainer, model):
    for ids in trainer.batches(DataLoader(IDS, 12, collate_fn=right)):
        with torch.no_grad():
            trainer.fetch(READING["final state"](model, ids).argmax(1))


def test_an_evaluation_that_reads_padding_is_refused_and_exact_on_whole_batches():
    def ratio_of_means(model, ids):
        mask = (ids > 0).double()[..., None]
        return (embed(model, ids) * mask).mean(1) / mask.mean(1)

    def unused(model, ids):
        return attended(model, ids).type_as(READING["mean"](model, ids))

    masking = [MASKING[name] for name in ("first state", "packed", "carried")] + [ratio_of_means, unused]
    reading = ["last state", "final state", "backwards", "mean"]
    equal = {f"masking {index}": evaluation(pool) for index, pool in enumerate(masking)}
    equal |= {f"{name}, whole": evaluation(READING[name], wrap=iter) for name in reading}
    refused = {name: evaluation(READING[name]) for name in reading}
    refused |= {"number": evaluation(READING["mean"], as_number=True), "inside": with_no_grad_inside}
    check(equal, {name: (program, "pass iter(loader)") for name, program in refused.items()}, size=2)
