"""What the fork server loads once, so that each test's ranks start in a few milliseconds."""

import gc

import pytest  # noqa: F401
import torch
import torch._dynamo

import paceline.csp.channels.channel
import paceline.executor.executor
import paceline.executor.strategies.sharded.strategy
import paceline.store.server.server  # noqa: F401
from paceline import SparseRows, kvstore
from paceline.csp.channels.shm.entries import kernels
from paceline.kernels.reduce import fold

torch.set_num_threads(1)
fold(torch.zeros(1), [torch.zeros(1)] * 2, torch.float32, "sum")
with kvstore.create() as store:
    store.init(0, torch.zeros(1, 1))
    store.set_optimizer("sgd", lr=1.0, maximize=True)
    store.push(0, torch.zeros(1, 1))
    store.push(0, SparseRows(torch.tensor([0, 0]), torch.zeros(2, 1), 1))
kernels()
torch._dynamo.trace_rules.get_torch_obj_rule_map()  # Each executor needs it.
gc.freeze()  # A collection in a child would otherwise copy every page.
