"""An `nccl` store's values on its root GPU: how a group of keys is summed there, updated and sent back."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from paceline import gpu
from paceline.kernels.optim.row_updates import working_dtype
from paceline.kernels.optim.rules import describe
from paceline.store.client.keys import Entry
from paceline.store.client.pieces import State
from paceline.store.nccl.launch_queue import Item
from paceline.store.rules import TORCH_OPTIMIZERS, Updater


@dataclass
class Held:
    value: Tensor
    state: State


class Root:
    """`numbers` are those of the store's GPUs, and the first is the root."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self.numbers, self.devices = list(numbers), [gpu.device(number) for number in numbers]
        self.held: dict[Entry, Held] = {}
        self._optimizers: dict[str, Any] = {}

    @torch.inference_mode(False)
    def hold(self, entry: Entry, value: Tensor, state: State) -> None:
        value, *planes = (part.to(self.devices[0], copy=True) for part in (value, *state.planes))
        self.held[entry] = Held(value, state._replace(planes=planes))

    def launch(self, items: list[Item]) -> None:
        """At most one reduce and one broadcast, each allocated for beforehand, and then one wait.

        After that wait no GPU uses any of the tensors, whichever streams they belong to.
        """
        streams = list(map(gpu.stream, self.devices))
        try:
            for callers in {id(item.streams): item.streams for item in items}.values():
                for own, theirs in zip(streams, callers, strict=True):
                    if own != theirs:
                        own.wait_stream(theirs)
            with torch.inference_mode(False), torch.no_grad():
                if pushes := [item for item in items if item.values]:
                    self._apply(pushes, self._sums(pushes))
            with torch.inference_mode():
                if pulls := [item for item in items if item.outs]:
                    self._send(pulls)
        finally:
            for stream in streams:
                stream.synchronize()

    def _sums(self, items: list[Item]) -> list[Tensor]:
        sums = {
            item: item.compressor.sum_on(self.devices[0], item.entry, item.values)
            for item in items
            if item.compressor
        }
        if whole := [item for item in items if item not in sums]:
            parts: dict[int, list[Tensor]] = {number: [] for number in self.numbers}
            for item in whole:
                own: dict[int, Tensor] = {}
                for value in item.values:
                    number = gpu.index(value)
                    own[number] = own[number] + value if number in own else value
                for number, value in own.items():
                    parts[number].append(value)
            flats = [_flatten_dense_tensors(tensors) for tensors in parts.values()]
            if len(whole) == 1:  # Then it is the caller's own memory.
                flats[0] = flats[0].clone()
            if len(flats) > 1 and len(flats[0]):
                gpu.reduce_to_first(flats)
            sums |= zip(whole, _shaped(flats[0], parts[self.numbers[0]]), strict=True)
        return [sums[item] for item in items]

    def _apply(self, items: list[Item], sums: list[Tensor]) -> None:
        by_updater: dict[Updater | None, list[tuple[Entry, Tensor]]] = defaultdict(list)
        for item, summed in zip(items, sums, strict=True):
            by_updater[item.updater].append((item.entry, summed))
        for updater, pairs in by_updater.items():
            held, summed_here = [self.held[entry] for entry, _ in pairs], [summed for _, summed in pairs]
            if updater is None:
                torch._foreach_copy_([each.value for each in held], summed_here)
            elif updater.custom:
                for entry, summed in pairs:
                    updater.custom(entry.key, summed, self.held[entry].value, **updater.rule.settings)
            else:
                self._step(updater, held, summed_here)

    def _step(self, updater: Updater, held: list[Held], sums: list[Tensor]) -> None:
        """PyTorch's own optimizer, on state in the form that a server keeps it in."""
        name, dtype = updater.name, working_dtype(sums[0].dtype)
        if name not in self._optimizers:
            self._optimizers[name] = TORCH_OPTIMIZERS[name]([torch.zeros(1)])
        optimizer, labels = self._optimizers[name], describe(name, updater.rule.settings).planes
        values = [each.value.detach().to(dtype) for each in held]
        optimizer.param_groups[0].update(updater.rule.settings, params=values)
        optimizer.state.clear()
        for each, value, summed in zip(held, values, sums, strict=True):
            _, step, planes = each.state if each.state.optimizer == name else State(name, 0, [])
            planes = [*planes, *(torch.full_like(value, updater.initial) for _ in labels[len(planes) :])]
            each.state, value.grad = State(name, step + 1, planes), summed.to(dtype)
            state = {label: plane for label, plane in zip(labels, planes, strict=False) if label}
            is_first_velocity = name == "sgd" and not step  # That is the gradient itself, undamped.
            optimizer.state[value] = {} if is_first_velocity else state | {"step": torch.tensor(float(step))}
        optimizer.step()
        for each, value in zip(held, values, strict=True):
            if name == "sgd" and labels:
                each.state.planes[0] = optimizer.state[value]["momentum_buffer"]
            if value.dtype is not each.value.dtype:
                each.value.copy_(value)
        optimizer.state.clear()
        optimizer.param_groups[0]["params"] = []

    def _send(self, items: list[Item]) -> None:
        values = [self.held[item.entry].value for item in items]
        outs: dict[int, list[tuple[Tensor, int]]] = defaultdict(list)
        for place, item in enumerate(items):
            for out in item.outs:
                outs[gpu.index(out)].append((out, place))
        sources = {}
        if not outs.keys().isdisjoint(self.numbers[1:]) and len(flat := _flatten_dense_tensors(values)):
            flats = [flat, *(torch.empty_like(flat, device=device) for device in self.devices[1:])]
            gpu.broadcast_from_first(flats)
            sources = {number: _shaped(own, values) for number, own in zip(self.numbers, flats, strict=True)}
        for number, pairs in outs.items():
            near = sources.get(number, values)
            torch._foreach_copy_([out for out, _ in pairs], [near[place] for _, place in pairs])


def _shaped(flat: Tensor, models: Sequence[Tensor]) -> list[Tensor]:
    """PyTorch leaves an empty tensor flat."""
    parts = zip(_unflatten_dense_tensors(flat, models), models, strict=True)
    return [part if part.numel() else part.view(model.shape) for part, model in parts]
