from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from torch import nn

import paceline
from paceline._torch import module_state


def test_an_attached_tensor_is_a_parameter_or_a_buffer_even_under_a_methods_name():
    root = nn.Module()
    module_state.attach_tensor(root, "train.weight", nn.Parameter(torch.ones(1)), is_persistent=True)
    module_state.attach_tensor(root, "train.count", torch.ones(1), is_persistent=True)
    slot = module_state.attach_tensor(root, "scratch", torch.ones(1), is_persistent=False)
    assert list(dict(root.named_parameters())) == ["train.weight"]
    assert list(root.state_dict()) == ["train.weight", "train.count"]
    root.double()
    assert slot.tensors[slot.key] is root.scratch and root.scratch.dtype == torch.float64


@pytest.mark.parametrize("convert", [nn.Module.double, nn.Module.cpu, lambda module: module.to(torch.half)])
def test_a_conversion_can_be_refused_from_inside_another_module(convert):
    class Refusing(module_state.ConversionCheckedModule):
        def _check_conversion(self, convert):
            raise ValueError("refused")

    with pytest.raises(ValueError, match="refused"):
        convert(nn.Sequential(Refusing()))


@pytest.mark.parametrize(
    "hook", ["load_state_dict_pre_hook", "load_state_dict_post_hook", "state_dict_post_hook"]
)
def test_each_kind_of_hook_is_seen(hook):
    module = nn.Linear(1, 1)
    assert not module_state.has_state_dict_hooks(module)
    getattr(module, f"register_{hook}")(lambda *_: None)
    assert module_state.has_state_dict_hooks(module)


@pytest.mark.parametrize("method", ["_save_to_state_dict", "_load_from_state_dict"])
def test_an_override_is_seen_and_is_what_pytorch_calls(method):
    calls = []
    module = type("Custom", (nn.Module,), {method: lambda *_: calls.append(method)})()
    module.load_state_dict(module.state_dict())
    assert calls == [method]
    assert module_state.overrides_state_dict_entries(module)
    assert not module_state.overrides_state_dict_entries(nn.BatchNorm1d(1))


def test_without_the_hooks_names_a_model_is_loaded_with_a_backup(monkeypatch, tmp_path):
    monkeypatch.setitem(vars(module_state.LOAD_HOOKS), "is_available", False)
    saved, loaded = nn.Linear(2, 2), nn.Linear(2, 2)
    assert module_state.has_state_dict_hooks(loaded) and module_state.overrides_state_dict_entries(loaded)
    try:
        paceline.save(tmp_path, model=saved)
        paceline.load(tmp_path, model=loaded)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    assert loaded.weight.equal(saved.weight)


def test_metadata_carries_a_modules_version_to_its_load():
    norm = nn.BatchNorm1d(1)
    metadata = module_state.get_metadata(norm.state_dict())
    assert metadata == {"": {"version": 2}}
    old_entries = OrderedDict(norm.state_dict())
    del old_entries["num_batches_tracked"]  # Only version 1 may lack it.
    norm.load_state_dict(old_entries)
    module_state.set_metadata(old_entries, metadata)
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        norm.load_state_dict(old_entries)


def test_the_name_that_compiling_adds():
    compiled = torch.compile(nn.Linear(1, 1, bias=False), backend="eager")
    assert list(compiled.state_dict()) == [f"{module_state.COMPILED_CHILD}.weight"]
