"""The three global random generators, handled as one."""

import json
import random

import numpy as np
import torch

from paceline.util.generators import RngState, seed_all, seed_from_text


def draws():
    return torch.rand(1).item(), np.random.rand(), random.random()


def test_a_state_that_went_through_json_repeats_the_draws():
    state = RngState.capture()
    expected = draws()
    assert RngState.capture().digest() != state.digest()
    RngState.from_json(json.loads(json.dumps(state.to_json()))).install()
    assert RngState.capture().digest() == state.digest()
    assert draws() == expected


def test_seeds_decide_the_draws_of_each_generator():
    for seed, first, second in [(seed_all, 1, 2), (seed_from_text, "a", "b")]:
        results = []
        for value in (first, first, second):
            seed(value)
            results.append(draws())
        assert results[0] == results[1]
        assert not set(results[0]) & set(results[2])
