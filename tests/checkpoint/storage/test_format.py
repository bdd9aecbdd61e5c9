"""What a save writes is pinned: the manifest's keys, the tags of values, and the bytes of the files."""

import json
from pathlib import Path

import pytest
import torch
from support.checkpoints import Odd, Store, plain_values
from torch import optim

import paceline

FORMAT_1 = Path(__file__).parents[1] / "format-1"


def contents_of(folder):
    return json.loads((folder / "paceline-manifest.json").read_bytes())["contents"]


@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
def test_values_models_and_optimizers_are_described_as_in_the_first_format(tmp_path):
    model = Odd(7)
    paceline.save(tmp_path, model=model, optimizer=optim.SGD(model.parameters(), 0.1), **plain_values())
    new, old = contents_of(tmp_path)["common"], contents_of(FORMAT_1)["common"]
    assert new["values"] == old["values"]
    assert new["objects"]["model"] == old["objects"]["model"]
    assert new["objects"]["optimizer"]["form"] == old["objects"]["optimizer"]["form"]


def test_the_keys_of_the_manifest_and_the_checksums_of_the_files(tmp_path):
    paceline.save(tmp_path, store=Store(range(3)), x=torch.arange(6).view(2, 3).t())
    contents = contents_of(tmp_path)
    assert list(contents) == ["generation", "common", "ranks", "streaming"]
    prefix = f"paceline-{contents['generation']}"
    for section in (contents["common"], *contents["ranks"]):
        assert list(section) == ["parts", "objects", "values", "streamed"]
    assert list(contents["ranks"][0]["values"]) == ["streams", "iteration"]
    assert contents["common"]["parts"] == [
        {"name": f"{prefix}-common-0.safetensors", "bytes": 248, "xxh3_64": "6d08796c9bf734be"}
    ]
    assert contents["streaming"] == {
        "labels": {"store": {"": "store"}},
        "parts": [
            {
                "name": f"{prefix}-pieces-0-0.safetensors",
                "bytes": 262228,
                "xxh3_64": "83fa4169b72b282f",
                "pieces": {"store": 3},
            }
        ],
    }
