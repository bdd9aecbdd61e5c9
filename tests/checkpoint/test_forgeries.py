"""The right checksums do not make a malformed checkpoint change anything."""

import json
import random

import numpy as np
import pytest
import torch
from fuzz.forgery import MANIFEST, Forgery, Trial, objects

import paceline

pytestmark = pytest.mark.filterwarnings("ignore:.*[Ss]parse")


@pytest.mark.parametrize("version", [1, 2])
def test_an_edited_checkpoint_is_loaded_whole_or_refused_unchanged(tmp_path, version):
    trial = Trial(tmp_path, version)
    assert trial.run(0, None)
    assert {trial.run(1, random.Random(seed).randrange) for seed in range(60 * version)} == {True, False}


def test_a_file_of_pieces_that_the_manifest_lacks_is_missed(tmp_path):
    paceline.save(tmp_path, **objects(2, 1))
    forgery = Forgery(tmp_path)
    forgery.tree[MANIFEST]["contents"]["streaming"]["parts"].clear()
    forgery.write(tmp_path)
    with pytest.raises(
        paceline.PacelineError, match=r"corrupt: .* key 'w' do not have each of its rows once"
    ):
        paceline.load(tmp_path, **objects(2, 77))


def test_a_state_that_would_crash_numpy_is_refused(tmp_path):
    state = np.random.get_state()
    np.random.set_state((*state[:2], 1 << 30))
    paceline.save(tmp_path)
    np.random.set_state(state)
    with pytest.raises(paceline.PacelineError, match="NumPy's generator is out of range"):
        paceline.load(tmp_path)


def test_a_store_refuses_a_malformed_state_dict_before_it_changes():
    store, state = objects(2, 77)["store"], objects(2, 1)["store"].state_dict()
    before = store.pull("w")
    state["pieces"][-1]["values"] = torch.zeros(2, 2)
    with pytest.raises(ValueError, match="A piece does not fit key 3"):
        store.load_state_dict(state)
    assert store.pull("w").equal(before)


@pytest.mark.parametrize("name", ["model", "store"])
def test_a_setting_that_pytorch_does_not_check_is_refused_before_the_load(tmp_path, name):
    saved, targets = objects(2, 1), objects(2, 77)
    for each in (saved["model"].table, saved["store"]):
        each.set_optimizer("sgd", dampening=0.125)
    paceline.save(tmp_path, **saved)
    forgery = Forgery(tmp_path)
    forgery.tree = json.loads(json.dumps(forgery.tree).replace("0.125", "[]"))
    forgery.write(tmp_path)
    with pytest.raises(ValueError, match="does not fit the checkpoint: dampening must be a number"):
        paceline.load(tmp_path, **{name: targets[name]})
