"""The earlier interface of the update rules. Use `registry` and `base`: this goes once nothing imports it."""

from collections.abc import Mapping
from typing import Any

import torch

from paceline.kernels.optim import base
from paceline.kernels.optim.registry import RULES_BY_NAME

DTYPES = (torch.float32, torch.float64)
ALL_DTYPES = base.FLOAT_DTYPES
MAX_STATES, MAX_SETTINGS, SCALE = base.MAX_STATE_BUFFERS, base.MAX_SETTINGS, base.SCALE
ROWWISE = "rowwise_adagrad"


class Update(base.Update):
    """`base.Update`, with its earlier names."""

    states = base.Update.state_names
    planes = base.Update.stored_names


def describe(name: str, group: Mapping[str, Any]) -> Update:
    """`UpdateRule.dense_update`."""
    return Update(*RULES_BY_NAME[name].dense_update(group))


def describe_lazy(name: str, group: Mapping[str, Any], step: int) -> Update:
    """`UpdateRule.sparse_update`."""
    return Update(*RULES_BY_NAME[name].sparse_update(group, step))
