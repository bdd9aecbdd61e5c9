from functools import partial

import torch

BOTH = ["index.Tensor", "_index_put_impl_"]


def test_random_lookups_and_their_gradients(draw, check, derivatives):
    for _ in range(15):
        matrix = torch.randn(draw.randint(1, 500), draw.randint(32, 100))
        ids = torch.randint(len(matrix), (draw.randint(2048, 3000), 2))[:, 0]
        check(partial(derivatives, lambda matrix, ids=ids: matrix[ids].sin(), matrix, order=2), ours=BOTH)


def test_other_indices_go_to_the_original(check, derivatives):
    matrix, ids = torch.randn(3000, 40), torch.randint(3000, (3000,))
    for index in (-ids, ids.view(2, -1), ids > 5, ids[:0], (ids, ids % 40), (slice(None), ids[:9] % 40)):
        check(partial(derivatives, lambda matrix, index=index: matrix[index], matrix), theirs=BOTH)
    check(partial(derivatives, lambda matrix: matrix[ids], matrix.double()), theirs=BOTH)
    check(lambda: matrix.t().contiguous().t()[ids], theirs=BOTH[:1])
    check(lambda: matrix.clone().index_put_((torch.arange(3000),), -matrix), theirs=BOTH[1:])
    check(lambda: matrix.clone().index_put_((ids,), matrix[0], accumulate=True), theirs=BOTH[1:])


def test_bad_input_raises_the_same_error(check):
    matrix, ids = torch.randn(3000, 40), torch.arange(3000)
    check(lambda: matrix[ids + 1])
    check(lambda: matrix.clone().index_put_((ids + 1,), matrix, accumulate=True))
    check(lambda: matrix.clone().index_put_((ids,), matrix.double(), accumulate=True))
