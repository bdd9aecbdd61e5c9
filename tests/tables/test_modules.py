"""The modules in one process: against `torch.nn`'s, and with bad arguments."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from support.stores import noise, same, single_worker
from support.tables import IDS, LEAST, MOST, contents, first_rows, learn, peek, some_ids, table
from torch import nn, tensor

import paceline
from paceline import Embedding, EmbeddingBag, EmbeddingDict, Ragged
from paceline.store.client.remote import RemoteStub


@pytest.fixture(scope="module", params=[0, 2])
def shared(request):
    with single_worker(request.param) as store:
        yield store


@pytest.fixture
def make(shared, request):
    return lambda *args, name="", **options: table(
        *args, name=request.node.name + name, store=shared, **options
    )


def test_a_new_row_depends_on_seed_and_id_alone(make):
    module = make(seed=5)
    module(IDS.flip(0)[:9])
    same(rows := module(IDS).detach(), first_rows(IDS, seed=5))
    assert len(rows.unique(dim=0)) == len(module) == len(IDS)
    assert not (rows == first_rows(IDS, seed=6)).any()


def test_new_rows_are_uniform_and_unrelated():
    rows = first_rows(range(20_000), 8, init_scale=2.0)
    assert rows.abs().max() <= 2 and rows.mean().abs() < 0.01
    both = torch.cat([rows[1:], rows[:-1], first_rows(range(19_999), 8, seed=1, init_scale=2.0)], 1)
    torch.testing.assert_close(both.T.cov(), torch.eye(24) * 4 / 3, atol=0.05, rtol=0)


def test_ids_that_share_low_bits_have_their_own_rows(make):
    module, ids = make(1, optimizer="sgd", lr=1.0, init_scale=0), [1, 1 + 2**32, -1, LEAST, MOST, 0]
    learn(module, ids, -torch.arange(6.0)[:, None])
    assert dict(zip(*(each.flatten().tolist() for each in module.export()), strict=True)) == {
        each: at for at, each in enumerate(ids)
    }


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (5,), (2, 3, 4)])
def test_ids_of_any_shape_strides_and_integer_type(make, shape):
    module, ids = make(), torch.randint(9, (*shape, 2), generator=torch.manual_seed(0))[..., 0]
    for dtype in (torch.int64, torch.int32, torch.uint8):
        same(rows := module(ids.to(dtype)), first_rows(range(9))[ids])
        rows.sum().backward()
    module.step()
    assert module.export()[0].tolist() == ids.unique().tolist()


def test_eval_and_frozen_tables_insert_nothing(make):
    module = make(optimizer="sgd", lr=1.0, init_scale=0)
    learn(module, [1])
    learn(module.eval(), [1, 2])
    with torch.inference_mode():
        module(tensor([3]))
    assert not module.train().requires_grad_(False)(tensor([1, 4])).requires_grad
    assert [each.tolist() for each in module.export()] == [[1], [[-2] * 3]]


def test_gradients_add_up_until_a_step_or_zero_grad(make):
    module = make(1, lr=1.0, init_scale=0)
    module(tensor([3])).sum().backward()
    module.zero_grad()
    for iteration in range(70):
        module(tensor([1, 2])).backward(tensor([[1.0], [(-1) ** iteration]]))
    module.step()
    module.step()
    assert peek(module, [1, 2, 3]).tolist() == [[-1], [0], [0]]


def test_what_a_table_was_given_may_change_before_its_step(make):
    module, start = make(optimizer="sgd", lr=1.0, init_scale=0), nn.Parameter(torch.zeros(1, 3))
    ids, gradient = tensor([1, 2]), torch.ones(3, 3)
    rows = module(ids)
    ids.zero_()
    torch.cat([start, rows.add_(5)]).backward(gradient)
    nn.utils.clip_grad_norm_([start], 0.1)
    gradient.zero_()
    module.step()
    assert peek(module, [0, 1, 2])[:, 0].tolist() == [0, -1, -1]


BAGS = {
    "offsets": (9, tensor([0, 2, 3]), False),
    "empty_bags": (6, tensor([0, 0, 3, 3, 6, 6], dtype=torch.int32), False),
    "one_each": (3, tensor([0, 1, 2]), False),
    "no_ids": (0, tensor([0, 0]), False),
    "last_offset": (5, tensor([0, 4, 4, 5]), True),
    "matrix": ((4, 3), None, False),
    "column": ((4, 1), None, False),
}


@pytest.mark.parametrize("case", BAGS)
@pytest.mark.parametrize("mode", ["sum", "mean", "weighted"])
def test_bags_are_torchs(make, case, mode):
    shape, offsets, has_last = BAGS[case]
    options = {"mode": mode.replace("weighted", "sum"), "include_last_offset": has_last}
    ours = make(3, EmbeddingBag, optimizer="sgd", lr=1.0, **options)
    theirs = nn.EmbeddingBag.from_pretrained(first_rows(IDS[:5]), freeze=False, **options)
    places, results = torch.searchsorted(IDS, some_ids(shape, 1)) % 5, []
    for module, ids in ((ours, IDS[places]), (theirs, places)):
        weights = noise(places.shape, 2).requires_grad_() if mode == "weighted" else None
        output = module(ids, offsets, per_sample_weights=weights)
        output.backward(noise(output.shape, 3))
        results.append((output, weights is None or weights.grad))
    torch.testing.assert_close(*results)
    ours.step()
    rows = ours.eval()(IDS[:5, None])
    torch.testing.assert_close(rows, theirs.weight - theirs.weight.grad)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_bags_of_other_dtypes_sum_precisely(dtype):
    module, ids = table(3, EmbeddingBag, mode="sum", dtype=dtype), torch.arange(3000)[None]
    rows, weights = (
        first_rows(ids[0], dtype=dtype).double(),
        torch.ones(1, 3000, dtype=dtype).requires_grad_(),
    )
    output = module(ids, per_sample_weights=weights)
    output.sum().backward()
    torch.testing.assert_close(output, rows.sum(0, keepdim=True).to(dtype))
    torch.testing.assert_close(weights.grad, rows.sum(1)[None].to(dtype))


def test_ragged_ids_of_one_and_two_levels(make):
    ids, inner, outer = some_ids(6, 0), tensor([0, 2, 2, 5, 6]), tensor([0, 3, 3, 4])
    bag, rows = make(3, EmbeddingBag, optimizer="sgd", lr=1.0), first_rows(ids)
    means = F.embedding_bag(torch.arange(6), rows, inner, include_last_offset=True)
    torch.testing.assert_close(bag(Ragged(ids, inner)), means)
    nested = bag(Ragged(ids, [outer, inner]))
    torch.testing.assert_close((nested.values, nested.levels), (means, [outer]))
    each = make(name="plain")(Ragged(ids, [outer, inner]))
    torch.testing.assert_close((each.values, each.levels), (rows, [outer, inner]))
    nested.values[3].sum().backward()
    bag.step()
    torch.testing.assert_close(bag(ids[5:, None]), rows[5:] - 1)


def test_a_dict_of_tables_travels_in_one_request(monkeypatch):
    with single_worker(2) as store:
        tables = EmbeddingDict({name: table(3, EmbeddingBag, name, store, seed=ord(name)) for name in "abc"})
        tables["d"], posts, post = tables["a"], [], RemoteStub.post
        monkeypatch.setattr(RemoteStub, "post", lambda link, *rest: (posts.append(link), post(link, *rest)))
        output = tables(
            {"c": IDS[:, None], "b": (IDS, torch.arange(40)), "a": IDS[:, None], "d": IDS[:, None]}
        )
        assert len(posts) == len(set(posts)) == 2
        sum(output.values()).sum().backward()
        tables.step()
        assert len(posts) == 4
        for name, rows in output.items():
            same(rows, first_rows(IDS, seed=ord(name.replace("d", "a"))))
            torch.testing.assert_close(tables[name].export()[1], rows - 0.01)
        with pytest.raises(KeyError, match="no table for feature 'e'"):
            tables({"a": tensor([[2]]), "e": IDS})
        with pytest.raises(TypeError, match="integers"):
            tables({"a": tensor([[2]]), "b": torch.ones(1, 1)})
        assert len(tables["a"]) == len(IDS)


@pytest.mark.slow
def test_compile_and_autocast_around_a_model_with_tables():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows, self.bags = table(optimizer="sgd", lr=1.0), table(3, EmbeddingBag, mode="sum")

        def forward(self, ids, weights):
            return (self.rows(ids) * 2).sin().sum() + self.bags(ids, None, weights * 2).cos().sum()

    def trained(wrap, casts):
        model, weights = Model(), noise((2, 4), 0).requires_grad_()
        forward = wrap(model)
        for step in range(2):
            with torch.autocast("cpu", torch.bfloat16, enabled=casts):
                forward(some_ids((2, 4), step), weights).backward()
            model.rows.step()
            model.bags.step()
        return model.rows.export(), model.bags.export(), weights.grad

    expected = trained(lambda model: model, False)
    torch.testing.assert_close(trained(lambda model: model, True), expected, rtol=0, atol=0)
    torch.testing.assert_close(
        trained(lambda model: torch.compile(model, backend="aot_eager"), False), expected
    )


@pytest.mark.parametrize("name", ["sgd", "adam", "rowwise_adagrad"])
def test_a_state_dict_has_everything(make, name):
    source = nn.Sequential(make(optimizer=name, lr=0.5, seed=3, max_rows=60, min_count=2))
    target = nn.Sequential(make(name="copy", optimizer="rmsprop", max_rows=60, min_count=2))
    learn(target[0], [77, 77])
    for step in range(3):
        learn(source[0], some_ids(20, step))
    torch.save(source.state_dict(), file := io.BytesIO())
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert contents(target) == contents(source)
    for model in (source, target):
        learn(model[0], [*IDS.tolist(), *range(2, 50), *range(2, 50)])
    assert contents(target) == contents(source)
    target.load_state_dict(nn.Sequential(table()).state_dict())
    assert len(target[0]) == 0


def test_a_state_dict_that_does_not_fit_changes_nothing():
    module, wide, large = table(max_rows=5), table(4), table()
    for each, ids in ((module, [1]), (wide, [2]), (large, range(6))):
        learn(each, ids)
    before, own = contents(module), module.state_dict()
    for state, message in [
        (wide.state_dict(), "3 of float32, but those saved 4"),
        (large.state_dict(), "6 rows do not fit"),
        (nn.Embedding(2, 3).state_dict(), "Missing key"),
        (own | {"weight": torch.zeros(2, 3)}, r"weight must be \[1, 3\]"),
        (own | {"outline": torch.zeros(2, dtype=torch.uint8)}, "The table"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            module.load_state_dict(state)
    assert contents(module) == before


def test_imported_rows_replace_values_and_state(make):
    module = make(lr=1.0, min_count=2)
    learn(module, [LEAST, LEAST, 5, 5])
    module.import_rows([MOST, LEAST], torch.full((2, 3), 4.0, dtype=torch.float64))
    learn(module, [LEAST, MOST])
    assert module.export()[0].tolist() == [LEAST, 5, MOST]
    torch.testing.assert_close(peek(module, [LEAST, MOST]), torch.full((2, 3), 3.0))


def test_bad_calls_are_refused_and_change_nothing(make):
    rows, bag, ids = make(max_rows=4), make(3, EmbeddingBag, name="bag", mode="sum"), tensor([4, 5, 6])
    mean = make(3, EmbeddingBag, name="mean", include_last_offset=True)
    learn(rows, [1])
    before = list(map(contents, (rows, bag, mean)))
    for kind, message, call, *arguments in [
        (TypeError, "integers, not torch.float32", rows, tensor([1.0])),
        (TypeError, "integers, not torch.bool", rows, tensor([True])),
        (TypeError, "not list", rows, [1]),
        (TypeError, "dense tensor", rows, ids.to_sparse()),
        (TypeError, "integers", bag, Ragged(torch.ones(2), [0, 2])),
        (TypeError, "offsets must be integers", bag, ids, tensor([0.0])),
        (ValueError, "without offsets", bag, ids),
        (ValueError, "with offsets", bag, ids[None], tensor([0])),
        (ValueError, r"shape \[1, 1, 3\]", bag, ids[None, None]),
        (ValueError, "start at 0", bag, ids, tensor([1, 2])),
        (ValueError, "start at 0", bag, ids, ids[:0]),
        (ValueError, "not decrease", bag, ids, tensor([0, 2, 1])),
        (ValueError, "not decrease", bag, ids, tensor([0, MOST, LEAST])),
        (ValueError, "nor pass the 3 ids", bag, ids, tensor([0, 4])),
        (ValueError, "end at the 3 ids", mean, ids, tensor([0, 2])),
        (ValueError, 'need mode="sum"', mean, ids, tensor([0, 3]), torch.ones(3)),
        (ValueError, r"shape \[3\], not \[2\]", bag, ids, tensor([0]), torch.ones(2)),
        (TypeError, "floats", bag, ids, tensor([0]), ids),
        (ValueError, r"shape \[3, 3\], not \[3, 4\]", rows.import_rows, ids, torch.ones(3, 4)),
        (TypeError, "integers", rows.import_rows, torch.ones(3), torch.ones(3, 3)),
        (ValueError, "twice", rows.import_rows, [2, 2], torch.ones(2, 3)),
        (ValueError, "max_rows=4", rows.import_rows, range(5), torch.ones(5, 3)),
        (ValueError, "no optimizer 'lion'", rows.set_optimizer, "lion"),
        (ValueError, "learning rate", lambda: rows.set_optimizer(lr=-1)),
        (TypeError, "momentum", lambda: rows.set_optimizer(momentum=0.9)),
        (ValueError, r"float32\[3\].*float32\[4\]", lambda: make(4, max_rows=4)),
        (TypeError, "cannot be copied", copy.deepcopy, rows),
    ]:
        with pytest.raises(kind, match=message):
            call(*arguments)
    assert list(map(contents, (rows, bag, mean))) == before


@pytest.mark.parametrize(
    ("kind", "message", "options"),
    [
        (TypeError, "no number of rows", {"name": 1000}),
        (ValueError, "dim must be", {"dim": 0}),
        (TypeError, "dim must be", {"dim": 2.5}),
        (ValueError, "max_rows must be", {"max_rows": 0}),
        (ValueError, "min_count must be", {"min_count": 0}),
        (ValueError, "init_scale must be", {"init_scale": -1}),
        (TypeError, "holds floats", {"dtype": torch.int32}),
        (TypeError, "dtype", {"dtype": "float32"}),
        (TypeError, "by its name", {"optimizer": torch.optim.SGD}),
        (TypeError, "padding_idx", {"padding_idx": 0}),
        (ValueError, "mode must be", {"mode": "max"}),
    ],
)
def test_bad_options_are_refused(kind, message, options):
    with paceline.kvstore.create() as store:
        with pytest.raises(kind, match=message):
            EmbeddingBag(**{"name": "t", "dim": 3, "store": store} | options)
        with pytest.raises(KeyError, match="no table 't'"):
            Embedding.open("t", store)


def test_a_gradient_that_the_program_changes_before_the_step_is_refused():
    table, gradient = paceline.Embedding("lent", 2, optimizer="sgd", lr=1.0), torch.ones(3, 2)
    ids = torch.tensor([5, 6, 5])
    before = table(ids)
    before.backward(gradient)
    gradient.zero_()
    with pytest.raises(paceline.PacelineError, match="has changed before the table's step"):
        table.step()
    table.zero_grad()
    table(ids).backward(torch.ones(3, 2))
    table.step()
    torch.testing.assert_close(table(ids), before - torch.tensor([[2.0], [1.0], [2.0]]))
