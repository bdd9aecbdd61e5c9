"""Batches that are read ahead, skipped, kept or zipped give one process's result, or an error."""

import copy
import gc
import itertools
import pickle
import queue
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import ranks
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import paceline
from paceline import MismatchError, PacelineError
from paceline.executor.data import batch_context

LENGTHS = [30, 3, 4, 28, 5, 2, 6, 3, 9, 9, 9, 9, 2, 40, 3, 4, 7, 25, 2, 3, 4, 31, 2, 5, 6]
SAMPLES = [(torch.arange(length) % 7 + 3 * index + 1, index % 4) for index, length in enumerate(LENGTHS)]


def collate(samples):
    ids, labels = zip(*samples, strict=True)
    return pad_sequence(ids, batch_first=True), torch.tensor(labels)


def by_length():
    """Three batches of eight, and one of a single sample, which leaves all other ranks a filler."""
    return DataLoader(SAMPLES, 8, collate_fn=collate)


def ready_made():
    """Equal shares, unequal ones, and fillers in the middle and at the end."""
    bounds = [0, 6, 12, 13, 20, 24, 25]
    return [collate(SAMPLES[start:stop]) for start, stop in itertools.pairwise(bounds)]


class Model(nn.Module):
    def __init__(self, has_table=False):
        super().__init__()
        self.words = nn.Embedding(100, 4, padding_idx=0)
        self.norm = nn.BatchNorm1d(2)
        self.head = nn.Linear(4, 4)
        self.table = None
        if has_table:
            options = {"optimizer": "adam", "lr": 0.1, "min_count": 2, "dtype": torch.float64}
            store = None if paceline.world_size() > 1 else paceline.kvstore.create()
            self.table = paceline.Embedding("first words", 4, store=store, **options)

    def forward(self, ids):
        x = self.words(ids).sum(1) / 9
        if self.table:
            x = x + self.table(ids[:, 0] % 5)
        return self.head(self.norm(x.view(-1, 2, 2)).flatten(1))


class OneProcess:
    """The oracle: plain PyTorch behind the executor's methods."""

    def __init__(self, model, optimizer):
        self.model = model
        self.optimizer = optimizer
        self.pending = []

    def batches(self, data):
        return data

    def fetch(self, tensor):
        return tensor.detach()

    def gather(self, tensor):
        return tensor

    def accumulate(self, loss, samples):
        self.pending.append((loss, samples))

    def step(self, loss=None, weight=None):
        if loss is None:
            loss = sum(each * count for each, count in self.pending) / sum(count for _, count in self.pending)
            self.pending = []
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.model.table:
            self.model.table.step()
        return loss.item()


class OnRanks(paceline.ParallelExecutor):
    gather = staticmethod(paceline.gather)

    def accumulate(self, loss, samples):
        super().accumulate(loss, "samples")


def moved(batch):
    """As `to(device)` does: new tensors with other memory."""
    return tuple(tensor.to(torch.int32).long() for tensor in batch)


def prefetched(batches):
    """As Lightning does."""
    iterator = iter(batches)
    batch = next(iterator)
    for following in iterator:
        yield batch
        batch = following
    yield batch


def one_ahead(batches):
    """As Accelerate does: a batch is moved just before the next is asked for."""
    iterator = iter(batches)
    batch = next(iterator)
    while batch is not None:
        current = moved(batch)
        batch = next(iterator, None)
        yield current


def chunks(batches, size):
    """As Hugging Face's Trainer does."""
    iterator = iter(batches)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


def in_a_thread(batches):
    """A prefetch thread, which is further ahead on some ranks than on others."""
    ready = queue.Queue(1 + 2 * paceline.rank())

    def load():
        try:
            for batch in batches:
                ready.put(moved(batch))
        finally:
            ready.put(None)

    threading.Thread(target=load, daemon=True).start()
    while (batch := ready.get()) is not None:
        yield batch


def twice(batches):
    return batches + batches


ORDERS = {
    "in its own iteration": lambda batches: batches,
    "prefetched": prefetched,
    "moved, then prefetched": lambda batches: prefetched(map(moved, batches)),
    "one ahead": one_ahead,
    "in chunks": lambda batches: itertools.chain.from_iterable(chunks(batches, 3)),
    "moved, then in chunks": lambda batches: itertools.chain.from_iterable(chunks(map(moved, batches), 3)),
    "in a thread": in_a_thread,
    "listed": lambda batches: twice(list(batches)),
    "reversed": lambda batches: reversed(list(batches)),
    "copied": lambda batches: copy.deepcopy(list(batches)),
    "moved, then listed": lambda batches: list(map(moved, batches)),
    "cycled": lambda batches: itertools.islice(itertools.cycle(batches), 2 * len(batches)),
    "every other": lambda batches: itertools.islice(batches, 1, None, 2),
    "all but the second": lambda batches: (batch for index, batch in enumerate(batches) if index != 1),
    "resumed at the last": lambda batches: itertools.islice(batches, len(batches) - 1, None),
    "resumed and prefetched": lambda batches: prefetched(itertools.islice(batches, 1, None)),
    "prefetched and left early": lambda batches: itertools.islice(prefetched(batches), 3),
}


def classify(trainer, model, batch):
    ids, labels = moved(batch)
    logits = model(ids)
    loss = trainer.step(F.cross_entropy(logits, labels))
    return loss, trainer.fetch(logits), trainer.fetch(labels)


def contrast(trainer, model, batch):
    ids, _ = moved(batch)
    outputs = trainer.gather(checkpoint(model, ids, use_reentrant=False))
    weights = torch.arange(1, len(outputs) + 1)[:, None]  # So that the rows' order matters.
    return trainer.step((weights * (outputs @ outputs.T).tanh()).mean())


def result_of(program, is_plain, has_table=False):
    torch.manual_seed(0)
    model = Model(has_table).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if is_plain:
        outputs = program(OneProcess(model, optimizer), model)
    else:
        with OnRanks(model, optimizer, kernels=False) as executor:
            outputs = program(executor, model)
    dense = {name: value for name, value in model.state_dict().items() if not name.startswith("table")}
    return outputs, dense, model.table.export() if has_table else ()


def assert_as_one_process(programs, size, **options):
    def main():
        results = {}
        for name, program in programs.items():
            try:
                results[name] = result_of(program, is_plain=False, **options)
            except Exception as error:
                raise AssertionError(name) from error
        return results

    expected = {name: result_of(program, is_plain=True, **options) for name, program in programs.items()}
    for results in ranks.run(main, ranks=size):
        torch.testing.assert_close(results, expected)


def in_every_order(body, sources=(by_length, ready_made)):
    def program(order, source):
        return lambda trainer, model: [
            body(trainer, model, batch) for batch in order(trainer.batches(source()))
        ]

    return {
        f"{source.__name__}, {name}": program(order, source)
        for name, order in ORDERS.items()
        for source in sources
    }


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("body", [classify, contrast])
def test_batches_may_be_used_in_any_order(body, size):
    assert_as_one_process(in_every_order(body), size)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_steps_are_watched_in_any_order(size):
    def program(order, mixes):
        def run(trainer, model):
            losses = []
            for ids, labels in order(trainer.batches(ready_made()[3:5] + ready_made())):
                count = len(ids)
                logits = model(ids)
                each = F.cross_entropy(logits.cumsum(0) if mixes else logits, labels, reduction="none")
                losses.append(trainer.step((each.sum() / count).sqrt() + each.sum() / 4))
            return losses

        return run

    names = ["listed", "reversed", "cycled", "in a thread", "prefetched", "in chunks"]
    assert_as_one_process({name: program(ORDERS[name], False) for name in names}, size)
    refusals = ranks.run(
        lambda: {name: outcome(program(ORDERS[name], True), False) for name in names}, ranks=size
    )
    for by_name in refusals:
        assert [name for name in names if "cumsum" not in str(by_name[name])] == []


def test_batches_that_only_garbage_holds_are_not_taken_for_kept_ones():
    def program(trainer, model):
        cycle = list(trainer.batches(ready_made()))[2:3]
        cycle.append(cycle)
        del cycle
        return [classify(trainer, model, batch) for batch in list(map(moved, trainer.batches(ready_made())))]

    def main():
        gc.disable()
        return result_of(program, is_plain=False)

    torch.testing.assert_close(ranks.run(main), [result_of(program, is_plain=True)] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_a_table_learns_from_batches_in_any_order(size):
    def body(trainer, model, batch):
        ids, labels = moved(batch)
        return trainer.step(F.cross_entropy(model(ids), labels))

    assert_as_one_process(in_every_order(body, [ready_made]), size, has_table=True)


@pytest.mark.parametrize("size", [2, 3])
def test_micro_batches_may_be_read_and_computed_ahead(size):
    def program(source, move):
        def run(trainer, model):
            results = []
            for chunk in chunks(map(move, trainer.batches(source())), 4):
                losses = [
                    (F.cross_entropy(model(ids), labels), len(ids)) for ids, labels in map(moved, chunk)
                ]
                for loss, samples in losses:
                    trainer.accumulate(loss, samples)
                results.append(trainer.step())
            return results

        return run

    cases = itertools.product([by_length, ready_made], [tuple, moved])
    assert_as_one_process(
        {f"{source.__name__}, {move.__name__}": program(source, move) for source, move in cases}, size
    )


@pytest.mark.parametrize("size", [2, 3])
def test_each_term_of_zipped_loops_counts_its_own_samples(size):
    def program(pair):
        def run(trainer, model):
            losses = []
            for first, second in pair(trainer.batches(ready_made()), trainer.batches):
                (ids, labels), (other_ids, _) = moved(first), moved(second)
                supervised = F.cross_entropy(model(ids), labels, label_smoothing=0.1)
                losses.append(trainer.step(supervised + 0.5 * model(other_ids).square().mean()))
            return losses

        return run

    pairs = {
        "zip": lambda first, batches: zip(first, batches(ready_made()[::-1]), strict=True),
        "cycle": lambda first, batches: zip(first, itertools.cycle(batches(ready_made()[1:3])), strict=False),
        "cycle of one": lambda first, batches: zip(
            first, itertools.cycle(batches(ready_made()[2:3])), strict=False
        ),
        "list": lambda first, batches: zip(first, list(batches(ready_made()[::-1])), strict=True),
    }
    assert_as_one_process({name: program(pair) for name, pair in pairs.items()}, size, has_table=True)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_evaluation_may_be_nested_in_training(size):
    def program(order, is_listed):
        def run(trainer, model):
            results = []
            held_out = trainer.batches(ready_made())
            held_out = list(held_out) if is_listed else held_out
            for batch in order(trainer.batches(by_length())):
                model.eval()
                with torch.no_grad():
                    results += [trainer.fetch(model(moved(each)[0])) for each in held_out]
                model.train()
                results.append(classify(trainer, model, batch))
            return results

        return run

    cases = itertools.product([iter, prefetched, in_a_thread], [False, True])
    assert_as_one_process(
        {f"{order.__name__}, {listed}": program(order, listed) for order, listed in cases}, size
    )


def test_the_batches_left_over_from_one_loop_do_not_disturb_the_next():
    def program(trainer, model):
        for chunk in chunks(one_ahead(trainer.batches(by_length())), 3):
            for ids, labels in chunk:
                trainer.accumulate(F.cross_entropy(model(ids), labels), len(ids))
            trainer.step()
        with torch.no_grad():
            return [trainer.fetch(model(ids)) for ids, _ in one_ahead(trainer.batches(by_length()))]

    assert_as_one_process({"train, then evaluate": program}, 2)


def test_state_that_is_carried_between_steps_does_not_tie_a_loss_to_an_earlier_batch():
    def program(order):
        def run(trainer, model):
            losses = []
            state = torch.zeros(4, dtype=torch.float64)
            for ids, labels in order(trainer.batches(ready_made())):
                logits = model(ids) + state
                losses.append(trainer.step(F.cross_entropy(logits, labels)))
                state = logits.detach().new_zeros(4)
            return losses

        return run

    assert_as_one_process({name: program(ORDERS[name]) for name in ("prefetched", "all but the second")}, 2)


@pytest.mark.slow
def test_a_compiled_model_follows_its_batches_without_compiling_for_each():
    def program(trainer, model):
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        forward = torch.compile(model, backend=backend, dynamic=True) if paceline.world_size() > 1 else model
        losses = []
        compiled = []
        for _ in range(3):  # The first steps of the first pass are watched, and so run eagerly.
            for ids, _ in prefetched(trainer.batches(ready_made())):
                losses.append(trainer.step(forward(ids).square().mean(), weight="samples"))
            compiled.append(len(graphs))
        assert compiled[1] == compiled[2]
        return losses

    assert_as_one_process({"compiled": program}, 2)


@pytest.mark.slow
def test_a_tracked_tensor_passes_through_the_eager_parts_of_a_compiled_function():
    def eager(x):
        for _ in range(1):  # A graph break in a loop makes the whole function run eagerly.
            torch._dynamo.graph_break()
        return x * x.shape[0]

    def main():
        executor = executor_of(nn.Linear(1, 1))
        compiled = torch.compile(lambda x: eager(x + 1) + 1, backend="eager")
        listed = list(executor.batches([torch.ones(2), torch.ones(1)]))
        assert [executor.fetch(compiled(x)).tolist() for x in listed] == [[3, 3], [3]]
        whole = torch.compile(lambda x: x.split(1)[0] + 1, backend="eager", fullgraph=True)
        assert [executor.fetch(whole(x)).tolist() for x in listed] == [[2, 2], [2]]

    ranks.run(main)


def test_a_loss_is_followed_through_a_table_alone():
    def program(order):
        def run(trainer, model):
            batches = order(trainer.batches(ready_made()))
            return [trainer.step(F.cross_entropy(model.table(ids[:, 0] % 5), y)) for ids, y in batches]

        return run

    names = ("prefetched", "reversed", "in a thread")
    assert_as_one_process({name: program(ORDERS[name]) for name in names}, 2, has_table=True)


def test_a_prefetch_thread_shuffles_as_one_process_does_in_each_epoch():
    def program(trainer, model):
        batches = trainer.batches(DataLoader(SAMPLES, 4, shuffle=True, collate_fn=collate))
        return [classify(trainer, model, batch) for _ in range(3) for batch in in_a_thread(batches)]

    assert_as_one_process({"shuffled": program}, 2)


def test_a_thread_is_warned_of_where_its_loop_needs_the_other_ranks():
    def main():
        batches = executor_of(nn.Linear(1, 1)).batches(ready_made(), sharded=True)
        with pytest.warns(UserWarning, match="put the thread inside"):
            assert len(list(in_a_thread(batches))) == 6

    ranks.run(main)


def short_last(count=19, last=1):
    """Equal batches and a short one. One sample leaves all ranks but the first a filler."""
    samples = (SAMPLES * 5)[: 6 * count + last]
    return [collate(samples[start : start + 6]) for start in range(0, len(samples), 6)]


def outcome(program, is_plain):
    try:
        return result_of(program, is_plain)
    except PacelineError as error:
        return str(error)


def assert_exact_or_refused(programs, size, exact=()):
    """Each program gives one process's result, or all ranks raise. Those named in `exact` must not raise."""
    by_rank = ranks.run(lambda: {name: outcome(each, False) for name, each in programs.items()}, ranks=size)
    wrong = {}
    for name, program in programs.items():
        results = [each[name] for each in by_rank]
        if all(isinstance(result, str) for result in results) and name not in exact:
            continue
        try:
            torch.testing.assert_close(results, [outcome(program, True)] * size)
        except (AssertionError, TypeError):
            wrong[name] = results[0] if isinstance(results[0], str) else "differs"
    assert not wrong, "\n".join(f"{name}: {why:.60}" for name, why in wrong.items())


def unseen(tensor):
    """A copy that tracking does not follow."""
    return torch.vmap(torch.clone)(tensor)


def count_hits(trainer, model, batch):
    model.eval()
    hits = (model(batch[0]).argmax(1) == batch[1]).sum().item()
    return trainer.fetch(torch.tensor([[hits, len(batch[1])]])).sum(0)


def after(convert, body=classify):
    return lambda trainer, model, batch: body(trainer, model, tuple(map(convert, batch)))


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("body", ["classify", "count", "numpy", "unseen"])
def test_data_that_tracking_loses_is_exact_or_refused_in_any_order(body, size):
    bodies = {
        "classify": classify,
        "count": count_hits,
        "numpy": after(through_numpy),
        "unseen": after(unseen),
    }
    programs = in_every_order(bodies[body], [short_last, by_length])
    programs = {name: each for name, each in programs.items() if "thread" not in name}
    exact = ["short_last, in its own iteration", "short_last, all but the second"]
    assert_exact_or_refused(programs, size, programs if body == "classify" else exact)


@pytest.mark.parametrize("size", [2, 3])
def test_results_of_several_batches_may_be_added_up_before_they_are_used(size):
    def summed(trainer, model):
        losses = []
        total = 0
        for index, (ids, labels) in enumerate(trainer.batches(short_last())):
            total = total + F.cross_entropy(model(ids), labels)
            if index % 2:
                losses.append(trainer.step(total))
                total = 0
        return losses

    def joined(trainer, model):
        results = []
        outputs = []
        for ids, _ in trainer.batches(short_last()):
            outputs.append(model.words(ids[:, 0]))
            if len(outputs) == 2:
                results.append(trainer.fetch(torch.cat(outputs)).sum(0))
                outputs = []
        return results

    assert_exact_or_refused({"summed": summed, "joined": joined}, size, exact=["summed"])


@pytest.mark.parametrize("last", [1, 4])
def test_what_an_earlier_loop_has_computed_is_a_constant_to_the_next(last):
    def program(trainer, model):
        counts = torch.zeros(4, dtype=torch.float64)
        for _, labels in trainer.batches(short_last(last=last)):
            counts = counts + F.one_hot(labels, 4).sum(0)
        ones = 1 + 0 * counts
        results = []
        for ids, labels in trainer.batches(ready_made()):
            logits = model(ids * ones[0].long())
            assert type(logits) is torch.Tensor or len(ids) == 1
            loss = trainer.step(F.cross_entropy(logits, labels, ones), weight="samples")
            results.append((loss, trainer.fetch(logits.detach() * ones)))
        return results

    assert_as_one_process({"class weights": program}, 2)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_data_that_leaves_tracking_before_it_is_read_ahead_is_exact_or_refused(size):
    def program(order, source, convert):
        def run(trainer, model):
            batches = ((convert(ids), convert(labels)) for ids, labels in trainer.batches(source()))
            return [trainer.step(F.cross_entropy(model(x), y), weight=len(y)) for x, y in order(batches)]

        return run

    names = ["prefetched", "one ahead", "in chunks", "listed", "reversed", "moved, then listed"]
    cases = itertools.product(names, [short_last, by_length], [through_numpy, torch.clone])
    programs = {
        f"{name}, {source.__name__}, {convert.__name__}": program(ORDERS[name], source, convert)
        for name, source, convert in cases
    }
    assert_exact_or_refused(
        programs, size, exact=[name for name in programs if "prefetched" in name and "clone" in name]
    )


def test_features_that_are_computed_once_and_reused_are_exact_or_refused():
    def program(trainer, model):
        with torch.no_grad():
            features = [(model.words(ids[:, :2]), labels) for ids, labels in trainer.batches(short_last(2))]
        losses = []
        for x, labels in twice(features):
            logits = model.norm(model.head(x)).sum(1)
            losses.append(trainer.step(F.cross_entropy(logits, labels), weight=len(labels)))
        return losses

    assert_exact_or_refused({"features": program}, 2)


def test_texts_beside_tensors_are_exact_or_refused_in_any_order():
    def with_texts():
        return [([str(word) for word in ids[:, 0].tolist()], labels) for ids, labels in short_last(1)]

    def program(order):
        def run(trainer, model):
            words = (torch.tensor(list(map(int, texts))) for texts, _ in order(trainer.batches(with_texts())))
            return [trainer.fetch(model.words(each)) for each in words]

        return run

    names = ["in its own iteration", "prefetched", "listed", "cycled", "resumed at the last"]
    assert_exact_or_refused({name: program(ORDERS[name]) for name in names}, 2, exact=names[:1])


def test_a_resumed_loop_whose_data_goes_through_numpy_is_exact():
    def program(trainer, model):
        batches = itertools.islice(trainer.batches(short_last()), 2, None)
        return [after(through_numpy)(trainer, model, batch) for batch in batches]

    assert_as_one_process({"resumed": program}, 2)


def test_a_loop_with_no_step_and_no_fetch_gets_plain_tensors_until_a_batch_differs():
    def main():
        batches = executor_of(nn.Linear(1, 1)).batches(short_last(10, last=4))
        assert [type(ids) is torch.Tensor for ids, _ in batches] == [True] * 10 + [False]
        with torch.no_grad():  # Where only a filler or shares by length make a difference.
            assert all(type(ids) is torch.Tensor for ids, _ in batches)

    ranks.run(main)


def executor_of(model):
    return paceline.ParallelExecutor(model, torch.optim.SGD(model.parameters(), 0.1), kernels=False)


@dataclass
class Record:
    x: torch.Tensor


FORMS = {
    "tensor": (lambda x: x, lambda batch: batch),
    "dict": (lambda x: {"x": x, "names": ["a"] * len(x)}, lambda batch: batch["x"]),
    "dataclass": (Record, lambda batch: batch.x),
    "object": (lambda x: SimpleNamespace(inner=[SimpleNamespace(x=x)]), lambda batch: batch.inner[0].x),
    "ragged": (lambda x: paceline.Ragged.from_lengths(x, [1] * len(x)), lambda batch: batch.values),
}


def test_a_ranks_own_batches_of_any_form_may_be_listed():
    def main():
        executor = executor_of(nn.Linear(1, 1))
        rank = paceline.rank()
        for name, (wrap, unwrap) in FORMS.items():
            own = [wrap(torch.tensor([10 * rank + index])) for index in range(1 + 2 * rank)]
            for _ in range(2):
                listed = list(executor.batches(own, sharded=True))
                assert [executor.fetch(unwrap(batch) + 0).tolist() for batch in listed] == [
                    [0, 10],
                    [11],
                    [12],
                ], name
            assert name not in ("tensor", "dict") or type(unwrap(own[0])) is torch.Tensor

    ranks.run(main)


def test_an_ordinary_loop_gets_plain_tensors_and_gets_them_again_after_a_skip():
    def main():
        model = Model()
        executor = executor_of(model)
        kept = []
        for ids, labels in executor.batches(by_length()):
            assert type(ids) is torch.Tensor
            executor.step(F.cross_entropy(model(ids), labels))
            kept.append(labels)
        assert {type(tensor) for tensor in (ids, *kept)} == {torch.Tensor}
        is_plain = []
        for index, (ids, labels) in enumerate(executor.batches(ready_made())):
            is_plain.append(type(ids) is torch.Tensor)
            if index != 1:
                executor.step(F.cross_entropy(model(ids), labels))
        assert is_plain == [True, True, False, True, True, True]
        assert {type(tensor) for tensor in (*model.parameters(), *model.buffers())} <= {
            nn.Parameter,
            torch.Tensor,
        }

    ranks.run(main)


def test_a_tracked_tensor_prints_pickles_and_saves_as_a_plain_one(tmp_path):
    def main():
        x, _ = list(executor_of(nn.Linear(1, 1)).batches([torch.ones(2), torch.ones(4)]))
        assert type(x) is not torch.Tensor
        assert (repr(x), f"{x.sum():.2f}") == ("tensor([1.])", "1.00")
        assert type(pickle.loads(pickle.dumps(x))) is torch.Tensor
        paceline.save(tmp_path, x=x)
        assert paceline.load(tmp_path)["x"].tolist() == [1]

    ranks.run(main)


def test_the_totals_of_a_loop_with_no_step_and_no_fetch_can_be_reduced_and_sent():
    def main():
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval()
        executor = paceline.ParallelExecutor(model, torch.optim.SGD(model.parameters(), 0.1))
        total = 0
        with torch.no_grad():
            for x in executor.batches([torch.ones(rows, 2) for rows in (4, 4, 6, 2)]):
                total = total + model(x).isfinite().sum()
        assert executor.fetch(total[None]).tolist() == [16, 16]
        channel = paceline.Channel(1)
        channel.send(total)
        assert channel.recv().item() == 16
        torch.distributed.all_reduce(total)
        assert total.item() == 32

    ranks.run(main)


def through_numpy(tensor):
    return torch.from_numpy(tensor.numpy())


def test_all_ranks_raise_where_a_filler_cannot_be_told():
    def main():
        model = Model()
        executor = executor_of(model)
        for order in ("prefetched", "listed", "cycled", "in chunks"):
            with pytest.raises(PacelineError, match="Cannot tell which one batch"):
                for batch in ORDERS[order](executor.batches(by_length(), cost=False)):
                    ids, labels = map(through_numpy, batch)
                    executor.step(F.cross_entropy(model(ids), labels))
        with pytest.raises(PacelineError, match="Cannot tell which one batch"):
            for ids, _ in prefetched(executor.batches(ready_made())):
                executor.fetch(ids)
                executor.fetch(torch.tensor([len(ids)]))
        for count in (2, 3):  # Results that are joined before they are fetched.
            outputs = [model.words(ids[:, 0]) for ids, _ in executor.batches(ready_made()[3 - count : 3])]
            with pytest.raises(PacelineError, match="Cannot tell which one batch"):
                executor.fetch(torch.cat(outputs))
        with pytest.raises(PacelineError, match="not known which one batch the rows are from"):
            for _, labels in prefetched(executor.batches(DataLoader(SAMPLES[:24], 8, collate_fn=collate))):
                executor.fetch(through_numpy(labels))

    ranks.run(main)


def test_untracked_data_is_accepted_where_the_batch_makes_no_difference():
    def program(order, data):
        def run(trainer, model):
            return [
                classify(trainer, model, tuple(map(through_numpy, each)))
                for each in order(trainer.batches(data))
            ]

        return run

    programs = {
        "no filler": program(prefetched, ready_made()[:2] + ready_made()[3:5]),
        "skipped long before the filler": program(
            ORDERS["all but the second"], ready_made()[:2] * 3 + ready_made()[5:]
        ),
    }
    assert_as_one_process(programs, 2)


def test_a_step_on_other_data_may_follow_a_kept_filler_if_it_has_a_weight():
    def main():
        model = nn.Linear(1, 1)
        executor = executor_of(model)
        (kept,) = executor.batches([torch.ones(1, 1)])
        assert len(executor.fetch(kept)) == 1
        executor.step(model(kept).mean())
        with pytest.raises(PacelineError, match="in its own iteration"):
            executor.step(model(torch.ones(8, 1)).mean())
        executor.step(model(torch.ones(8, 1)).mean(), weight=8)

    ranks.run(main)


def test_ranks_that_step_on_different_listed_batches_are_told():
    def main():
        model = nn.Linear(1, 1)
        executor = executor_of(model)
        listed = list(executor.batches([torch.ones(4, 1)] * 2))
        with pytest.raises(MismatchError, match="The batch of this step"):
            executor.step(model(listed[paceline.rank()]).mean())

    ranks.run(main)


def test_an_adapter_may_name_each_batchs_context():
    def program(trainer, model):
        if isinstance(trainer, OneProcess):
            return [classify(trainer, model, batch) for batch in reversed(list(by_length()))]
        results = []
        for batch, context in reversed(list(trainer.batches(by_length()).with_contexts())):
            assert type(batch[0]) is torch.Tensor
            with batch_context.using(context):
                results.append(classify(trainer, model, tuple(map(through_numpy, batch))))
        return results

    assert_as_one_process({"named": program}, 3)


def test_a_kept_batchs_forward_pass_draws_by_rank_and_leaves_the_common_streams_alone():
    def main():
        model = nn.Sequential(nn.Linear(1, 64), nn.Dropout())
        executor = executor_of(model)
        listed = list(executor.batches([torch.ones(3, 1)] * 2))
        common = torch.get_rng_state()
        masks = []
        for x in listed:
            output = model(x)
            masks.append(tuple((output[0] == 0).tolist()))
            executor.step(output.mean())
            assert torch.equal(torch.get_rng_state(), common)
        return masks

    first, second = ranks.run(main)
    assert len({*first, *second}) == 4
