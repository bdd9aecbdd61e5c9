"""A load is whole or refused, and a save of what cannot be stored loses nothing."""

import copy
import gc
import json
import os
import shutil

import numpy as np
import pytest
import torch
from support import ranks
from torch import nn, optim

import paceline
from paceline.checkpoint.storage import manifest


def trained(seed, width=3, kind=optim.Adam):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, width))
    optimizer = kind(model.parameters(), 0.1 * seed)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "scheduler": optim.lr_scheduler.StepLR(optimizer, seed)}


def refusal(path, **objects):
    """The error of a load, which must have changed nothing."""

    def states():
        return repr([each.state_dict() for each in objects.values()]), torch.get_rng_state().tolist()

    before = states()
    with pytest.raises(Exception) as caught:
        paceline.load(path, **objects)
    assert states() == before and gc.isenabled()
    return caught.value


def part(path, label="common-0"):
    return next(path.glob(f"*-{label}.safetensors"))


def flip(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


def replace(path, old, new):
    (path / manifest.NAME).write_text((path / manifest.NAME).read_text().replace(old, new))


def rewrite(path, change):
    """Edit the manifest, and give it the right checksum."""
    contents = copy.deepcopy(manifest.read(path))
    change(contents["common"])
    (path / manifest.NAME).write_bytes(manifest.render(contents))


def point_outside(path):
    outside = shutil.copy(part(path), path.parent)
    rewrite(path, lambda common: common["parts"][0].update(name=f"../{os.path.basename(outside)}"))


DAMAGE = {
    "common-0.safetensors does not match its checksum": lambda path: flip(part(path)),
    "rank-1.safetensors does not match its checksum": lambda path: flip(part(path, "rank-1")),
    "is truncated: it has 100 bytes": lambda path: os.truncate(part(path), 100),
    "is truncated: it has 0 bytes": lambda path: os.truncate(part(path), 0),
    "has grown": lambda path: os.truncate(part(path), 10**6),
    "common-0.safetensors is missing": lambda path: part(path).unlink(),
    "is not whole JSON": lambda path: os.truncate(path / manifest.NAME, 200),
    "json does not match its checksum": lambda path: replace(path, '"step":41', '"step":42'),
    "has format version 3, and this release reads versions 1 to 2": lambda path: replace(
        path, '"version":1,', '"version":3,'
    ),
    "names the format 'other'": lambda path: replace(path, "paceline-checkpoint", "other"),
    "is malformed (TypeError": lambda path: (path / manifest.NAME).write_text("[]"),
    "is malformed (RecursionError": lambda path: (path / manifest.NAME).write_text("[" * 10**6),
    "and the limit is 67108864": lambda path: os.truncate(path / manifest.NAME, manifest.MAX_BYTES + 1),
    "which is not a file of this checkpoint": point_outside,
    "unknown tag 'os.getcwd'": lambda path: rewrite(path, lambda c: c["values"].update(x={"os.getcwd": []})),
    "cannot create an OBJECT array": lambda path: rewrite(
        path, lambda c: c["values"].update(x={"array": ["model/0.bias", "O", [1]]})
    ),
}


def test_damage_is_named_on_every_rank_and_changes_nothing(tmp_path):
    def load_each():
        return [refusal(tmp_path / str(number), **trained(2)) for number in range(len(DAMAGE))]

    ranks.run(lambda: paceline.save(tmp_path / "whole", step=41, **trained(1)))
    for number, damage in enumerate(DAMAGE.values()):
        damage(shutil.copytree(tmp_path / "whole", tmp_path / str(number)))
    for errors in (*ranks.run(load_each), load_each()):
        for cause, error in zip(DAMAGE, errors, strict=True):
            assert type(error) is paceline.PacelineError
            assert cause in str(error)


def test_a_manifest_may_be_reformatted(tmp_path):
    paceline.save(tmp_path, loss=0.1, name="é")
    text = json.dumps(json.loads((tmp_path / manifest.NAME).read_text()), indent=2, ensure_ascii=False)
    (tmp_path / manifest.NAME).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert paceline.load(tmp_path) == {"loss": 0.1, "name": "é"}


def hooked():
    def refuse(module, keys):
        if not module[0].bias.equal(bias):
            raise RuntimeError("a hook refuses")

    model = trained(2)["model"]
    bias = model[0].bias.clone()
    model.register_load_state_dict_post_hook(refuse)
    return model


@pytest.mark.parametrize(
    ("change", "kind", "cause"),
    [
        (lambda: {"model": trained(2, width=4)["model"]}, ValueError, "size mismatch for 1.weight"),
        (
            lambda: {"model": trained(2)["model"][:1]},
            ValueError,
            'Unexpected key(s) in state_dict: "1.weight"',
        ),
        (lambda: {"model": hooked()}, ValueError, "model does not fit the checkpoint: RuntimeError: a hook"),
        (
            lambda: trained(2, width=4),
            ValueError,
            "has shape [3, 2] in parameter group 0 where optimizer has",
        ),
        (lambda: trained(2, kind=optim.SGD), ValueError, "that has Adam where optimizer has SGD"),
        (
            lambda: {"ema": nn.Linear(1, 1)},
            KeyError,
            "no object named ema. Its objects: model, optimizer, sch",
        ),
        (lambda: {"step": nn.Linear(1, 1)}, KeyError, "as a plain value"),
    ],
)
def test_an_object_that_does_not_fit_leaves_all_unchanged(tmp_path, change, kind, cause):
    paceline.save(tmp_path, step=1, **trained(1))
    error = refusal(tmp_path, **dict(reversed((trained(2) | change()).items())))
    assert type(error) is kind
    assert cause in str(error)


def test_a_model_that_saves_less_than_it_loads_is_refused_whole(tmp_path):
    def head_only(objects):
        whole = objects["model"].state_dict
        objects["model"].state_dict = lambda: {key: each for key, each in whole().items() if key[0] == "1"}
        return objects

    paceline.save(tmp_path, **head_only(trained(1)))
    error = refusal(tmp_path, **head_only(trained(2)))
    assert type(error) is ValueError and "Missing key(s)" in str(error)


def test_one_rank_s_mismatch_undoes_the_load_on_all(tmp_path):
    def load():
        return [refusal(tmp_path, **trained(2) | {"model": trained(2, width=3 + paceline.rank())["model"]})]

    paceline.save(tmp_path, **trained(1))
    for (error,) in ranks.run(load):
        assert type(error) is ValueError
        assert "paceline.load failed on rank 1: model does not fit" in str(error)


def test_an_object_that_refuses_its_own_state_is_reported(tmp_path):
    class Stubborn(nn.Module):
        def load_state_dict(self, state):
            raise NotImplementedError("never")

    paceline.save(tmp_path, thing=Stubborn())
    error = refusal(tmp_path, thing=Stubborn())
    assert "thing does not fit" in str(error)
    assert "thing may have changed" in error.__notes__[0]


def test_paths_and_arguments_that_are_no_checkpoint(tmp_path):
    (tmp_path / "model.pt").write_text("mine")
    with pytest.raises(FileNotFoundError, match="No such checkpoint"):
        paceline.load(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="Not a checkpoint"):
        paceline.load(tmp_path)
    with pytest.raises(NotADirectoryError, match="is a folder"):
        paceline.load(tmp_path / "model.pt")
    with pytest.raises(FileExistsError, match="is a folder"):
        paceline.save(tmp_path / "model.pt", step=1)
    with pytest.raises(ValueError, match="needs a path"):
        paceline.save("", step=1)
    with pytest.raises(TypeError, match="Plain values are not passed to load"):
        paceline.load(tmp_path, step=0)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"model.pt": "mine"}


def nested(depth):
    return {"x": nested(depth - 1)} if depth else 0


@pytest.mark.parametrize(
    ("value", "kind", "cause"),
    [
        (lambda: {"f": [len]}, TypeError, "value/f/0 is a builtin_function_or_method"),
        (lambda: [nn.ReLU()], TypeError, "Pass it under a name of its own"),
        (lambda: np.array([None]), TypeError, "an array of object"),
        (lambda: np.ma.masked_array([1], [True]), TypeError, "is a MaskedArray"),
        (lambda: nn.Linear(1, 1, device="meta"), TypeError, "value/weight is a meta tensor"),
        (lambda: nn.LazyLinear(1), TypeError, "is a UninitializedParameter"),
        (lambda: torch.empty(1, dtype=torch.bits8), TypeError, "a tensor of torch.bits8"),
        (lambda: torch.eye(2).to_sparse_csc(), TypeError, "has the layout torch.sparse_csc"),
        (lambda: nested(65), ValueError, "nested more than 64 deep"),
        (lambda: "x" * 10**5, ValueError, "Pass long lists as tensors"),
    ],
)
def test_what_cannot_be_stored_leaves_the_last_checkpoint(tmp_path, monkeypatch, value, kind, cause):
    monkeypatch.setattr(manifest, "MAX_BYTES", 10**5)
    paceline.save(tmp_path, value=nested(64))
    files = sorted(tmp_path.iterdir())
    with pytest.raises(kind, match=cause):
        paceline.save(tmp_path, value=value())
    assert sorted(tmp_path.iterdir()) == files
    assert paceline.load(tmp_path) == {"value": nested(64)}


def test_ranks_must_make_the_same_call(tmp_path):
    def calls():
        rank, errors = paceline.rank(), []
        for call in (
            lambda: paceline.save(tmp_path / f"rank{rank}", step=1),
            lambda: paceline.save(tmp_path / "run", **{["step", "epoch"][rank]: 1}),
            lambda: [paceline.save, paceline.load][rank](tmp_path / "run"),
        ):
            with pytest.raises(paceline.MismatchError) as caught:
                call()
            errors.append(str(caught.value))
        return errors

    for paths, names, verbs in ranks.run(calls):
        assert f"rank 1: paceline.save('{tmp_path}/rank1', step)" in paths
        assert "run', step)" in names and "run', epoch)" in names
        assert "rank 0: paceline.save(" in verbs and "rank 1: paceline.load(" in verbs
    assert not list(tmp_path.iterdir())
