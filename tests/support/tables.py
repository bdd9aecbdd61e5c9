"""Naive models of embedding tables, and what their tests share."""

import numpy as np
import torch

import paceline
from paceline import kvstore

LEAST, MOST = -(2**63), 2**63 - 1
IDS = torch.tensor([LEAST, MOST, -1, 0, 1, 1 + 2**32, *range(1024, 35 * 1024, 1024)]).sort().values


def table(dim=3, kind=None, name="t", store=None, **options):
    """One that needs no job."""
    return (kind or paceline.Embedding)(name, dim, store=store or kvstore.create(), **options)


def first_rows(ids, dim=3, **options):
    return peek(table(dim, **options), ids)


def peek(module, ids):
    was_training = module.training
    try:
        return module.eval()(torch.as_tensor(ids)).detach()
    finally:
        module.train(was_training)


def learn(module, ids, gradient=None):
    rows = module(torch.as_tensor(ids))
    rows.backward(torch.ones_like(rows) if gradient is None else gradient)
    module.step()


def some_ids(count, *seed):
    """With repeats."""
    return IDS[np.random.default_rng(seed).integers(len(IDS), size=count)]


def contents(module):
    return {name: tensor.tolist() for name, tensor in module.state_dict().items()}


class Recency:
    """Which ids have a row: those seen `min_count` times, while among the `limit` most recent."""

    def __init__(self, limit, min_count):
        self.limit, self.min_count, self.time = limit, min_count, 0
        self.rows, self.candidates, self.counts = {}, {}, {}

    def see(self, ids):
        self.time += 1
        for each in ids:
            if each not in self.rows:
                self.counts[each] = self.counts[each] + 1 if each in self.candidates else 1
                self.candidates[each] = self.time
            if each in self.rows or self.counts[each] >= self.min_count:
                self.candidates.pop(each, None)
                self.rows[each] = self.time

    def evict(self):
        for kind in (self.rows, self.candidates):
            for _, each in sorted((time, each) for each, time in kind.items())[: -self.limit]:
                del kind[each]
