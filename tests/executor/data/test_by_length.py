"""Shares by length: ranks get other samples, and the program gets one process's results."""

import random
import threading
from collections import UserDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import ranks
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader

import paceline
from paceline._torch.training.dataloader import pin_memory
from paceline.executor.data.by_length.shares import _LoadedShare

LENGTHS = [30, 3, 4, 28, 5, 2, 6, 3, 9, 9, 9, 9, 2, 40, 3, 4, 7]
TOKENS = [torch.arange(length) % 7 + 10 * index + 1 for index, length in enumerate(LENGTHS)]


def pad(samples, value=0):
    return pad_sequence([torch.as_tensor(sample) for sample in samples], True, value)


def executor(model=None, **options):
    with torch.random.fork_rng():
        model = model or nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return paceline.ParallelExecutor(model, optimizer, kernels=False, **options)


def loader(samples=TOKENS, collate=pad, **options):
    return DataLoader(samples, 8, collate_fn=collate, **options)


def shares(data, **options):
    """The numbers of this rank's samples in each padded batch."""
    return [(batch[:, 0] // 10).tolist() for batch in executor().batches(data, **options)]


def is_in_order(data, **options):
    batches = executor().batches
    return repr(list(batches(data, **options))) == repr(list(batches(data, cost=False)))


def tokenise(texts):
    return pad([[int(word) for word in text.split()][:40] for text in texts])


def with_lengths(samples):
    return {
        "ids": pad(samples),
        "lengths": [len(sample) for sample in samples],
        "own": torch.arange(len(samples)),
    }


class Batched(list):
    def __getitems__(self, indices):
        return [{"ids": self[index].tolist(), "label": 1} for index in indices]


def text(tokens):
    return " ".join(map(str, tokens.tolist()))


FORMS = {
    "tensors": lambda: loader(),
    "lists": lambda: loader([tokens.tolist() for tokens in TOKENS]),
    "arrays": lambda: loader([(t.numpy(), 1.5) for t in TOKENS], lambda pairs: pad(x for x, _ in pairs)),
    "mappings": lambda: loader(
        [UserDict(ids=t.tolist(), mask=[1] * len(t)) for t in TOKENS], lambda b: pad(s["ids"] for s in b)
    ),
    "objects": lambda: loader([SimpleNamespace(x=t) for t in TOKENS], lambda b: pad(s.x for s in b)),
    "channels": lambda: loader([t[None].bfloat16() for t in TOKENS], lambda b: pad(s[0].long() for s in b)),
    "clips": lambda: loader(
        [{"path": "a.wav", "audio": t.repeat_interleave(999)} for t in TOKENS],
        lambda b: pad(s["audio"][::999] for s in b),
    ),
    "text": lambda: loader([text(tokens) for tokens in TOKENS], tokenise),
    "__getitems__": lambda: loader(Batched(TOKENS), lambda batch: pad(s["ids"] for s in batch)),
    "workers": lambda: loader(num_workers=2),
    "persistent": lambda: loader(num_workers=1, persistent_workers=True),
}


@pytest.mark.slow
@pytest.mark.parametrize(("size", "env"), [(2, None), (3, ranks.on_hosts("aab"))])
def test_samples_of_any_form_are_shared_by_length_and_fetched_in_order(size, env):
    def main():
        made, expected = executor(), shares(loader())
        for name, form in FORMS.items():
            data = form()
            assert shares(data) == expected, name
            for batch, joint in zip(made.batches(data, prefetch=len), loader(), strict=True):
                assert torch.equal(made.fetch(batch, padding_value=0), joint), name
            assert shares(data, cost=False) != expected, name
        assert shares(loader(TOKENS[8:])) == expected[1:]
        return expected[0]

    found = ranks.run(main, ranks=size, env=env)
    assert sorted(sample for share in found for sample in share) == list(range(8))
    assert size > 2 or found[0] == [0, 3]


def test_a_job_of_one_calls_only_the_collate_function_once_for_each_batch():
    def main():
        calls = []
        shares(loader(collate=lambda samples: calls.append(1) or pad(samples)), cost=calls.append)
        return calls

    assert ranks.run(main, ranks=1) == [[1, 1, 1]]


@pytest.mark.parametrize("workers", [0, 1])
def test_each_sample_is_loaded_once_although_its_length_is_random(workers, tmp_path):
    class Cropped:
        def __len__(self):
            return 16

        def __getitem__(self, index):
            with open(tmp_path / "loads", "a") as file:
                print(index, file=file)
            return torch.full([random.randint(1, 50)], 10 * index)

    def main():
        return shares(loader(Cropped(), num_workers=workers))

    first, second = ranks.run(main)
    assert sorted(map(int, (tmp_path / "loads").read_text().split())) == list(range(16))
    assert sorted(first[0] + second[0]) == list(range(8)) and first != [[0, 1, 2, 3], [8, 9, 10, 11]]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.rnn = nn.Embedding(200, 4, 0), nn.BatchNorm1d(4), nn.GRU(4, 4)

    def forward(self, ids):
        return self.norm(self.table(ids).sum(1) / 9)


def by_tokens(model, ids, gather):
    return F.cross_entropy(model.table(ids).mT, (ids % 4).masked_fill(ids == 0, -100))


def by_two_means(model, ids, gather):
    out = model.table(ids).sum(1)
    return (F.cross_entropy(out, ids[:, 0] % 4) + F.cross_entropy(-out, ids[:, 0] % 3)) / 2


def by_contrast(model, ids, gather):
    scores = gather(model(ids)) @ gather(model.table(ids[:, :2]).flatten(0, 1)).T
    tokens = gather(model.table(ids)).sum(1).square().mean(1)
    weights = torch.arange(len(scores)) / 99
    return (
        F.cross_entropy(scores, 2 * torch.arange(len(scores)), reduction="none") + weights * tokens
    ).mean()


def by_hinge(model, ids, gather):
    out = gather(model(ids))
    return (out @ out.T).relu().triu(1).sum() / (len(out) * (len(out) - 1))


def longest_first(samples):
    return pad(sorted(samples, key=len, reverse=True))


def by_packing(model, ids, gather):
    packed = pack_padded_sequence(model.table(ids), (ids > 0).sum(1), batch_first=True)
    return model.rnn(packed)[1].square().mean()


def concatenated(samples):
    counts = torch.tensor([len(sample) for sample in samples])
    starts = counts.cumsum(0) - counts
    edges = torch.cat(
        [start + torch.arange(count).flip(0) for start, count in zip(starts, counts, strict=True)]
    )
    return torch.cat(samples), edges, starts


def by_nodes(model, graphs, gather):
    nodes = model.table(graphs[0])
    return (nodes * nodes[graphs[1]]).mean()


def train(collate, loss, count, is_plain, **options):
    torch.manual_seed(0)
    model = Encoder().double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    data, losses = loader((TOKENS + TOKENS)[:count], collate), []
    made = None if is_plain else paceline.ParallelExecutor(model, optimizer, kernels=False)
    for batch in made.batches(data, **options) if made else data:
        if made:
            losses.append(made.step(loss(model, batch, paceline.gather)))
            continue
        optimizer.zero_grad()
        value = loss(model, batch, lambda x: x)
        value.backward()
        losses.append(value.item())
        optimizer.step()
    return losses, model.state_dict()


@pytest.mark.parametrize("size", [2, 4])
def test_training_gives_one_processs_result(size):
    programs = [
        (pad, by_tokens, 17),
        (pad, by_contrast, 19),
        (pad, by_hinge, 16),
        (pad, by_tokens, 21),
        (longest_first, by_packing, 17),
        (concatenated, by_nodes, 17),
    ] + [(pad, by_two_means, 16)] * (size == 2)

    def main():
        return [train(*program, False) for program in programs]

    for program, result in zip(programs, ranks.run(main, ranks=size)[-1], strict=True):
        torch.testing.assert_close(result, train(*program, True), msg=program[1].__name__)


def test_rows_of_tokens_take_the_joint_batchs_order():
    views = [
        lambda ids: ids[:, :2].flatten(),
        lambda ids: ids[ids > 0],
        lambda ids: ids[:, 1:][ids[:, 1:] > 0],
        lambda ids: ids > 0,
        lambda ids: (ids[:, None] * ids[..., None]).float(),
    ]

    def main():
        made = executor()
        for ids, joint in zip(made.batches(loader()), loader(), strict=True):
            for view in views:
                assert torch.equal(made.fetch(view(ids)), view(joint))
            flat = made.fetch(ids.flatten())
            assert torch.equal(flat[flat > 0], joint[joint > 0])
            assert made.fetch(torch.tensor([len(ids)])).sum() == len(joint)
        for ids in made.batches(loader(TOKENS[:8], lambda samples: pad(samples, 999))):
            assert torch.equal(made.fetch(ids, padding_value=999), pad(TOKENS[:8], 999))
        assert torch.equal(made.fetch(ids[:, 0]), pad(TOKENS[:8])[:, 0])  # The loop had one batch.
        graphs = loader(collate=concatenated)
        for share, joint in zip(made.batches(graphs), graphs, strict=True):
            assert torch.equal(made.fetch(share[0]), joint[0])

    ranks.run(main)


def test_rows_of_unknown_samples_are_refused_in_training_and_exact_in_evaluation():
    def main():
        made, data, kept = executor(), loader(TOKENS[:16]), []
        for ids, joint in zip(made.batches(data), data, strict=True):
            kept.append(ids[:, 0])
            with pytest.raises(paceline.PacelineError, match="which sample each"):
                made.fetch(ids[ids % 10 == 5])
            assert torch.equal(made.fetch(ids.float())[made.fetch(ids % 10 == 5)], joint[joint % 10 == 5])
        assert sorted(made.fetch(torch.cat(kept)).tolist()) == list(range(1, 160, 10))
        with torch.no_grad():
            for ids, joint in zip(made.batches(data), data, strict=True):
                assert torch.equal(made.fetch(ids[ids % 10 == 5]), joint[joint % 10 == 5])
            assert not is_in_order(data, cost=len)

    ranks.run(main)


def test_rows_that_two_lengths_explain_are_refused():
    def main():
        made, other = executor(), [28, 4, 3, 30, 5, 2, 6, 3]
        pairs = [(tokens, torch.ones(length)) for tokens, length in zip(TOKENS, other, strict=False)]
        for ids in made.batches(loader(pairs, lambda samples: pad(y for _, y in samples))):
            with pytest.raises(paceline.PacelineError, match="which sample each"):
                made.fetch(ids[ids > 0])

    ranks.run(main)


def test_each_ranks_totals_keep_the_order_of_ranks():
    def main():
        made, totals = executor(), torch.arange(4) + 4 * paceline.rank()
        evenly = [torch.arange(length) for length in (9, 9, 9, 9, 7, 7, 7, 7)]  # Best as two shares of four.
        for data in (loader(TOKENS[:16]), loader(evenly, torch.cat)):
            for _ in made.batches(data):
                assert made.fetch(totals).tolist() == list(range(8))

    ranks.run(main)


def test_only_rows_of_samples_are_padded_unasked():
    def main():
        made = executor()
        for ids in made.batches(loader(TOKENS[:8])):
            for wrong in (ids.T, ids[None, :, 0]):
                with pytest.raises(paceline.MismatchError, match="samples in dimension 0"):
                    made.fetch(wrong)
            joint = pad(TOKENS[:8])
            assert torch.equal(made.fetch((ids > 0).long()), (joint > 0).long())
            for labels, expected in [(ids, joint), (ids % 2, joint % 2)]:
                fetched = made.fetch(labels.masked_fill(ids == 0, -100))
                assert torch.equal(fetched, expected.masked_fill(joint == 0, -100))
        for ids in made.batches(loader([[1, 0], [0, 1]] * 2 + [[1, 1, 0]] * 4), cost=False):
            assert made.fetch(ids)[:, 2].tolist() == [-100] * 4 + [0] * 4  # No rank has padded its labels.
        for ids in made.batches(loader(TOKENS[:8])):
            assert made.fetch(ids[None, :, 0], padding_value=0).shape == (2, 6)

    ranks.run(main)


def test_the_size_of_an_equal_share_as_a_weight_gives_way_to_the_losss_own_count():
    def main():
        model = nn.Linear(1, 1)
        made = executor(model)
        expected = model(pad(TOKENS[:8])[:, :1].float()).mean().item()
        for ids in made.batches(loader(TOKENS[:8])):
            assert made.step(model(ids[:, :1].float()).mean(), weight=4) == pytest.approx(expected)

    ranks.run(main)


@pytest.mark.parametrize("has_gradient", [True, False])
def test_gathered_rows_that_are_located_by_rank_are_refused(has_gradient):
    def local_loss(model, ids, gather):
        queries, keys = model.table(ids).sum(1) / 9, model.table(ids[:, 1])
        scores = queries @ gather(keys if has_gradient else keys.detach()).T
        start = paceline.rank() * len(ids) if gather is paceline.gather else 0
        return F.cross_entropy(scores, (start + torch.arange(len(ids))) % 8)

    def main():
        with pytest.raises(paceline.PacelineError, match="cost=False"):
            train(pad, local_loss, 16, False)
        return train(pad, local_loss, 16, False, cost=False)

    torch.testing.assert_close(ranks.run(main)[0], train(pad, local_loss, 16, True))


def test_a_divisor_may_be_a_constant_or_the_shares_tokens():
    def by_constant(model, ids, gather):
        return model.table(ids).square().sum() / 6  # Shares have 2 and 6 samples.

    def by_count(model, nodes, gather):
        return model.table(nodes).square().sum() / len(nodes)

    programs = [(pad, by_constant, 8), (torch.cat, by_count, 8)]
    results = ranks.run(lambda: [train(*program, False) for program in programs])[0]
    torch.testing.assert_close(results, [train(*program, True) for program in programs])


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


class Columns(list):
    def __getitems__(self, indices):
        return [pad([self[index] for index in indices]), torch.tensor(indices)]


def only_in_workers(samples):
    return pad(samples) + 0 * torch.utils.data.get_worker_info().id


@pytest.mark.slow
def test_shares_stay_in_order_where_moving_samples_is_wrong_or_useless():
    def main():
        locked = [(tokens, threading.Lock() if index == 3 else None) for index, tokens in enumerate(TOKENS)]
        weight = torch.ones(1, requires_grad=True)
        sources = {
            "equal": loader([tokens[:2] for tokens in TOKENS]),
            "nearly equal": loader([(torch.ones(9999), t) for t in TOKENS], lambda b: pad(t for _, t in b)),
            "file names": loader([f"{'a' * n}.wav" for n in LENGTHS], list),
            "ids": loader([f"clip_{'1' * n}" for n in LENGTHS], list),
            "fixed size": loader(collate=lambda b: pad([torch.ones(50).long(), *b])[1:]),
            "roles": loader(collate=lambda b: (pad(b), torch.arange(len(b)) % 2)),
            "pairs": loader(TOKENS[:16], lambda b: (pad(b[0::2]), pad(b[1::2]))),
            "sorted": loader(collate=longest_first),
            "unpicklable": loader(locked[:8], lambda b: pad(t for t, _ in b)),
            "unpicklable in a worker": loader(locked[:8], lambda b: pad(t for t, _ in b), num_workers=1),
            "unloadable": loader([(t, Unloadable()) for t in TOKENS], lambda b: pad(t for t, _ in b)),
            "with a gradient": loader([tokens * weight for tokens in TOKENS]),
            "needs a worker": loader(collate=only_in_workers, num_workers=1),
            "columns": DataLoader(Columns(TOKENS), 4, collate_fn=list),
            "ready-made": list(loader()),
        }
        assert [name for name, data in sources.items() if not is_in_order(data)] == []
        made = executor()
        for ids, first in zip(made.batches(loader()), made.batches(list(loader())), strict=True):
            assert torch.equal(ids[:, 0], first[:, 0])
        assert len(next(iter(executor(Encoder(), batch_norm="local").batches(loader())))) == 4

    ranks.run(main)


def test_asynchronous_ranks_keep_shares_in_order():
    def main():
        with executor(strategy="parameter_server", synchronous=False) as made:
            return [(batch[:, 0] // 10).tolist() for batch in made.batches(loader(TOKENS[:8]), cost=len)]

    assert ranks.run(main) == [[[0, 1, 2, 3]], [[4, 5, 6, 7]]]


def test_common_collate_functions_get_shares_by_length():
    def masked(samples):
        ids = pad(samples)
        return ids * (torch.rand(ids.shape) < 0.8), ids > 0

    def main():
        for collate in (with_lengths, masked, list, concatenated, pad_sequence):
            assert not is_in_order(loader(collate=collate)), collate

    ranks.run(main)


def test_trying_the_collate_function_leaves_its_state_and_the_random_streams_alone():
    class Counting:
        def __init__(self):
            self.calls, self.generator = 0, torch.Generator().manual_seed(0)

        def __call__(self, samples):
            self.calls += 1
            return tokenise(samples), torch.rand(1, generator=self.generator), np.random.rand(), self.calls

    def closure():
        calls, sizes, generator = 0, [], np.random.default_rng(0)

        def collate(samples):
            nonlocal calls
            calls += 1
            sizes.append(len(samples))
            return tokenise(samples), generator.random(), torch.rand(1), calls, len(sizes)

        return collate

    def main():
        for make in (Counting, closure, lambda: Counting().__call__):
            results = []
            for cost in (None, False):
                torch.manual_seed(1)
                data = loader(list(map(text, TOKENS)), make())
                results.append(list(executor().batches(data, cost=cost)))
            assert len(results[0][0][0]) != 4
            assert repr([batch[1:] for batch in results[0]]) == repr([batch[1:] for batch in results[1]])

    ranks.run(main)


def test_a_batch_is_split_alike_whichever_batches_came_before():
    def to_multiples(samples):
        ids = pad(samples)
        return F.pad(ids, (0, -ids.shape[1] % 8))

    def main():
        short = [tokens[: 2 + index % 5] for index, tokens in enumerate(TOKENS[:8])]
        resumed = shares(loader(TOKENS[:8], to_multiples))
        assert shares(loader(short + TOKENS[:8], to_multiples))[1:] == resumed
        return resumed

    assert ranks.run(main)[0] == [[0, 3]]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("cost", [None, lambda sample: len(sample[1])])
def test_a_collate_function_that_loads_files_loads_each_once(workers, cost, tmp_path):
    def load(samples):
        with open(tmp_path / "loads", "a") as file:
            print(*(name for name, _ in samples), file=file)
        return pad(tokens for _, tokens in samples)

    clips = [(f"clip{index}.wav", tokens) for index, tokens in enumerate(TOKENS[:16])]
    found = ranks.run(lambda: shares(loader(clips, load, num_workers=workers), cost=cost))
    assert sorted((tmp_path / "loads").read_text().split()) == sorted(name for name, _ in clips)
    assert found[0][0] == ([0, 3] if cost else [0, 1, 2, 3])


def test_cost_gives_the_lengths():
    def main():
        numbers = DataLoader(10 * torch.arange(17)[:, None], 8)
        assert shares(numbers, cost=lambda x: torch.tensor(LENGTHS)[x // 10]) == shares(loader())
        assert is_in_order(loader(), cost=lambda sample: 0)
        for kind, message, cost in [
            (TypeError, "function of a sample, None or False, not True", True),
            (TypeError, "function of a sample, None or False, not 0", 0),
            (TypeError, "one number for a sample, not a Tensor", lambda sample: sample),
            (TypeError, "not a NoneType", lambda sample: None),
            (ValueError, "returned -1", lambda sample: -1),
            (ValueError, "returned nan", lambda sample: np.nan),
        ]:
            with pytest.raises(kind, match=message):
                shares(loader(), cost=cost)
        with pytest.warns(UserWarning, match="no effect on ready-made batches"):
            assert is_in_order(list(loader()), cost=len)

    ranks.run(main)


def test_batches_are_pinned_wherever_they_are_collated():
    class Pinnable:
        def __init__(self, samples):
            self.ids, self.is_pinned = pad(samples), False

        def pin_memory(self):
            self.is_pinned = True
            return self

    def main():
        torch.accelerator.is_available = lambda: True
        data = loader(collate=Pinnable, pin_memory=True)
        return [(len(batch.ids), batch.is_pinned) for batch in executor().batches(data)]

    assert ranks.run(main)[0][::2] == [(2, True), (1, True)]
    assert pin_memory(_LoadedShare(None, Pinnable(TOKENS), is_collated=True)).content.is_pinned
