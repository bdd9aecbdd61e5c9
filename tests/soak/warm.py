"""What the fork server loads once, so that replacing an actor costs little."""

import gc

import support.warm  # noqa: F401
import torch
from support.stores import single_worker

import paceline
from soak import channels, serving, training  # noqa: F401

with single_worker(1) as store:
    for optimizer in ("sgd", "adagrad"):
        table = paceline.Embedding(optimizer, 2, optimizer=optimizer, dtype=torch.float64, store=store)
        table(torch.tensor([1, 1])).sum().backward()
        table.step()
        table.load_state_dict(table.state_dict())
    store.init(0, torch.zeros(1, dtype=torch.float64))
    store.set_optimizer("sgd")
    store.push(0, torch.zeros(1, dtype=torch.float64))
gc.freeze()
