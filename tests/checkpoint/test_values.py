"""What is saved comes back as it was."""

import copy
import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support.checkpoints import Odd, plain_values
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

import paceline
from paceline.fileio.safetensors import DTYPES

FORMAT_1 = Path(__file__).parent / "format-1"


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, np.ndarray | np.generic):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
        assert getattr(actual, "_metadata", None) == getattr(expected, "_metadata", None)
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert repr(actual) == repr(expected)


def test_plain_values_come_back_and_nothing_is_unpickled(tmp_path, monkeypatch):
    paceline.save(tmp_path / "new" / "run", **plain_values())
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    assert_same(paceline.load(tmp_path / "new" / "run"), dict(sorted(plain_values().items())))


def test_the_stored_format_1_checkpoint_opens():
    """Never write that folder again: it stands for the checkpoints that users have. Two workers saved it."""
    model = Odd(0)
    optimizer = optim.SGD(model.parameters(), 1.0)
    assert_same(
        paceline.load(FORMAT_1, model=model, optimizer=optimizer), dict(sorted(plain_values().items()))
    )
    assert_same(model.state_dict(), Odd(7).state_dict())
    assert optimizer.param_groups[0]["momentum"] == 0.5
    assert optimizer.state[model.head.bias]["momentum_buffer"].tolist() == [1, 2, 3]
    assert (torch.initial_seed(), np.random.randint(1000), random.randrange(1000)) == (0, 684, 864)


def test_the_safetensors_library_reads_the_files(tmp_path):
    tensors = {name: torch.arange(1, 4).to(dtype) for name, dtype in DTYPES.items()}
    tensors["wide"] = torch.randn(2, 300_000, 2).permute(2, 1, 0)
    paceline.save(tmp_path, **tensors)
    (part,) = tmp_path.glob("*-common-*")
    for read in (safetensors.torch.load_file(part), paceline.load(tmp_path)):
        for name, tensor in tensors.items():
            assert read[name].dtype == tensor.dtype
            assert torch.equal(read[name].float(), tensor.float())
    json.loads((tmp_path / "paceline-manifest.json").read_bytes(), parse_constant=pytest.fail)


def test_a_state_dict_keeps_its_ties_layouts_and_metadata(tmp_path):
    state = Odd(1).state_dict()
    paceline.save(tmp_path, state=state)
    loaded = paceline.load(tmp_path)["state"]
    assert_same(loaded, state)
    assert loaded["head.weight"] is loaded["embedding.weight"]
    assert all(loaded[key].stride() == state[key].stride() for key in ("transposed", "convolution.weight"))


def test_what_is_loaded_outlives_the_files(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = optim.Adagrad(model.parameters(), initial_accumulator_value=3)
    paceline.save(tmp_path, optimizer=optimizer, tensor=torch.ones(3), array=np.ones(3))
    values = paceline.load(tmp_path, optimizer=optimizer)
    for part in tmp_path.glob("*.safetensors"):
        part.write_bytes(bytes(part.stat().st_size))
    assert [values["tensor"].sum(), values["array"].sum(), optimizer.state[model.bias]["sum"][0]] == [3, 3, 3]


def partly_compiled(model):
    model.norm = torch.compile(model.norm)
    return model


@pytest.mark.parametrize("saved_as", [lambda model: model, torch.compile, partly_compiled])
@pytest.mark.parametrize("loaded_as", [lambda model: model, torch.compile, partly_compiled])
def test_a_model_loads_whether_or_not_either_side_is_compiled(tmp_path, saved_as, loaded_as):
    paceline.save(tmp_path, model=saved_as(Odd(1)))
    model = Odd(2)
    paceline.load(tmp_path, model=loaded_as(model))
    assert_same(list(model.state_dict().values()), list(Odd(1).state_dict().values()))


def test_a_model_gets_its_extra_state_and_its_lazy_shapes(tmp_path):
    class Noted(nn.Sequential):
        note = None

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, note):
            self.note = note

    saved, loaded = Noted(nn.LazyLinear(2)), Noted(nn.LazyLinear(2))
    saved(torch.ones(3))
    saved.note = {"seen": (1, 2)}
    paceline.save(tmp_path, model=saved)
    paceline.load(tmp_path, model=loaded)
    assert_same(loaded.state_dict(), saved.state_dict())


def two(optimizer):
    return [lr_scheduler.LinearLR(optimizer, total_iters=4), lr_scheduler.MultiStepLR(optimizer, [1, 1, 5])]


SCHEDULERS = {
    "ChainedScheduler": lambda o: lr_scheduler.ChainedScheduler(two(o)),
    "ConstantLR": lr_scheduler.ConstantLR,
    "CosineAnnealingLR": lambda o: lr_scheduler.CosineAnnealingLR(o, 9),
    "CosineAnnealingWarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2, 2),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2, mode="triangular2"),
    "ExponentialLR": lambda o: lr_scheduler.ExponentialLR(o, 0.9),
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "LinearLR": lr_scheduler.LinearLR,
    "MultiStepLR": lambda o: lr_scheduler.MultiStepLR(o, [1, 4, 4]),
    "MultiplicativeLR": lambda o: lr_scheduler.MultiplicativeLR(o, lambda step: 1 / (1 + step)),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=9),
    "PolynomialLR": lr_scheduler.PolynomialLR,
    "ReduceLROnPlateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, "max", patience=1),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(o, two(o), [4]),
    "StepLR": lambda o: lr_scheduler.StepLR(o, 2),
    "SWALR": lambda o: swa_utils.SWALR(o, 0.01, 5),
}
OPTIMIZERS = {
    name: kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and optim.Optimizer in kind.__mro__[1:]
} | {
    "SGD": lambda p: optim.SGD(p, 0.1, 0.9),
    "Adam": lambda p: optim.Adam(p, torch.tensor(0.1), amsgrad=True),
    "LBFGS": lambda p: optim.LBFGS(p, 0.01, 2),
}


def training(optimizer_name, scheduler_name):
    model = nn.Embedding(4, 3, sparse=optimizer_name in ("SGD", "SparseAdam", "Adagrad"))
    optimizer = OPTIMIZERS[optimizer_name](model.parameters())
    scheduler, average = SCHEDULERS[scheduler_name](optimizer), swa_utils.AveragedModel(model)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "average": average}


def three_steps(model, optimizer, scheduler, average):
    def loss():
        optimizer.zero_grad()
        value = model(torch.randint(4, [3])).square().sum()
        value.backward()
        return value.detach()

    for _ in range(3):
        value = optimizer.step(loss)
        scheduler.step(*[value] if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) else [])
        average.update_parameters(model)
    return copy.deepcopy([each.state_dict() for each in (model, optimizer, scheduler, average)])


@pytest.mark.parametrize(
    "names",
    [(name, "StepLR") for name in OPTIMIZERS] + [("AdamW", name) for name in SCHEDULERS],
    ids="-".join,
)
def test_every_optimizer_and_scheduler_goes_on_as_if_never_stopped(tmp_path, names):
    first, second = training(*names), training(*names)
    paceline.save(tmp_path, **first)
    three_steps(**first)
    paceline.save(tmp_path, **first)
    expected = three_steps(**first)
    assert paceline.load(tmp_path, **second) == {}
    assert_same(three_steps(**second), expected)
