"""What is saved comes back as it was."""

import copy
import json
import math
import pickle
import random
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

import paceline
from paceline.checkpoint.parts import DTYPES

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


def plain_values():
    """One of every tag. The stored format-1 checkpoint holds these: add to them in another function."""
    grid = torch.arange(24.0).reshape(2, 3, 4)
    return {
        "numbers": [0, -(2**80), 0.1, -0.0, math.inf, -math.inf, math.nan, 1 - 2j, True, None],
        "texts": ("", "naïve \N{SNOWMAN}\n\0", "\udc80", b"", b"\0\xff", Path("runs/a")),
        "mappings": [
            {1: "int", "1": "str", (1, 2): None, "tensor": "x"},
            Counter([3, 3]),
            OrderedDict(b=1, a=2),
        ],
        "collections": [{1}, frozenset([2]), deque([1, 2], 5), torch.Size([2, 3]), (), [], {}],
        "settings": [torch.bfloat16, torch.device("cpu")],
        "tensors": [grid, grid.permute(2, 0, 1), grid[:, 1, ::3], grid[0, :1, 0], grid[0, 0, 1], grid[:0]],
        "views": [grid[0, :, :1].expand(3, 5), torch.complex(grid, -grid).conj(), grid.cdouble().conj().imag],
        "sparse": [
            torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2, 3], [4], check_invariants=True),
            grid.to_sparse(),
        ],
        "compressed": grid[0].to_sparse_csr(),
        "arrays": [np.arange(6).reshape(2, 3).T, np.arange(3, dtype=">f2"), np.zeros((0, 2)), np.array(3.0)],
        "other_arrays": [np.array(["a", "bc"]), np.array(["2020-01-02"], "M8[D]"), np.broadcast_to(1j, 3)],
        "scalars": [np.float64(0.5), np.float32("nan"), np.uint8(7), np.True_, np.str_("x")],
        "clashing": {"a/b": torch.ones(1), "a": {"b": torch.zeros(1)}, 1: grid + 1, "1": grid + 2},
        "__metadata__": torch.ones(2),
    }


class Odd(nn.Module):
    """Tied, transposed, channels-last, half, complex and empty tensors, and a module with a version."""

    def __init__(self, value):
        super().__init__()
        self.embedding, self.head, self.norm = nn.Embedding(3, 2), nn.Linear(2, 3), nn.BatchNorm1d(2)
        self.head.weight = self.embedding.weight
        self.convolution = nn.Conv2d(2, 2, 2).to(torch.bfloat16, memory_format=torch.channels_last)
        self.transposed, self.nothing = nn.Parameter(torch.zeros(3, 2).t()), nn.Parameter(torch.zeros(0, 2))
        self.register_buffer("waves", torch.zeros(3, dtype=torch.complex128))
        for tensor in self.state_dict().values():
            tensor.copy_(value + torch.arange(tensor.numel()).view(tensor.shape))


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


def test_the_safetensors_library_reads_the_parts(tmp_path):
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
