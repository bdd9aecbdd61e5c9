from functools import partial

import torch

BOTH = ["index.Tensor", "_index_put_impl_"]


def test_random_lookups_and_their_gradients(draw, check, derivatives):
    for _ in range(15):
        table = torch.randn(draw.randint(1, 500), draw.randint(32, 100))
        ids = torch.randint(len(table), (draw.randint(2048, 3000), 2))[:, 0]
        check(partial(derivatives, lambda table, ids=ids: table[ids].sin(), table, order=2), ours=BOTH)


def test_other_indices_go_to_the_original(check, derivatives):
    table, ids = torch.randn(3000, 40), torch.randint(3000, (3000,))
    for index in (-ids, ids.view(2, -1), ids > 5, ids[:0], (ids, ids % 40), (slice(None), ids[:9] % 40)):
        check(partial(derivatives, lambda table, index=index: table[index], table), theirs=BOTH)
    check(partial(derivatives, lambda table: table[ids], table.double()), theirs=BOTH)
    check(lambda: table.t().contiguous().t()[ids], theirs=BOTH[:1])
    check(lambda: table.clone().index_put_((torch.arange(3000),), -table), theirs=BOTH[1:])
    check(lambda: table.clone().index_put_((ids,), table[0], accumulate=True), theirs=BOTH[1:])


def test_bad_input_raises_the_same_error(check):
    table, ids = torch.randn(3000, 40), torch.arange(3000)
    check(lambda: table[ids + 1])
    check(lambda: table.clone().index_put_((ids + 1,), table, accumulate=True))
    check(lambda: table.clone().index_put_((ids,), table.double(), accumulate=True))
