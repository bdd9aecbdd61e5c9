"""An `nccl` store's values on its root GPU: how a batch of keys is summed there, updated and sent back."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline import gpu
from paceline._torch.tensors import copy_all
from paceline.kernels.dtypes import working_dtype
from paceline.store.client.keys import KeyEntry
from paceline.store.nccl.launch_queue import KeyOperation
from paceline.store.rules import Updater
from paceline.store.states import State


@dataclass
class ResidentKey:
    """A key's value and optimizer state, while they are on the root GPU."""

    value: Tensor
    state: State


class RootGpu:
    """Holds keys on the first of a store's GPUs, and runs their pushes and pulls.

    Attributes:
        indices: Those of the store's GPUs, in ascending order. It is empty until the first push.
        devices: The same GPUs, as devices.
        residents: The keys that are here, and not in the store's server on the host.
    """

    def __init__(self) -> None:
        self.indices: list[int] = []
        self.devices: list[torch.device] = []
        self.residents: dict[KeyEntry, ResidentKey] = {}
        self._optimizers: dict[str, torch.optim.Optimizer] = {}  # By name. They hold nothing between steps.

    def use_gpus(self, indices: Sequence[int]) -> None:
        """Fix the store's GPUs."""
        self.devices = [gpu.device(index) for index in indices]
        self.indices = list(indices)

    @torch.inference_mode(False)
    def add(self, entry: KeyEntry, value: Tensor, state: State) -> None:
        """Copy a key to the root GPU."""
        root = self.devices[0]
        buffers = [buffer.to(root, copy=True) for buffer in state.planes]
        self.residents[entry] = ResidentKey(value.to(root, copy=True), state._replace(planes=buffers))

    def launch(self, operations: list[KeyOperation]) -> None:
        """Run a batch with at most one reduce and one broadcast, each allocated for beforehand, and wait.

        After that wait no GPU uses any of the tensors, whichever streams they belong to.
        """
        streams = list(map(gpu.stream, self.devices))
        try:
            _wait_for_callers(streams, operations)
            with torch.inference_mode(False), torch.no_grad():
                if pushes := [operation for operation in operations if operation.values]:
                    self._update(pushes, self._sums(pushes))
            with torch.inference_mode():
                if pulls := [operation for operation in operations if operation.outs]:
                    self._broadcast(pulls)
        finally:
            for stream in streams:
                stream.synchronize()

    def _sums(self, pushes: list[KeyOperation]) -> list[Tensor]:
        """Each push's sum over its devices, on the root."""
        sums = {
            push: push.compressor.sum_on(self.devices[0], push.entry, push.values)
            for push in pushes
            if push.compressor
        }
        if uncompressed := [push for push in pushes if not push.compressor]:
            sums |= zip(uncompressed, self._reduce(uncompressed), strict=True)
        return [sums[push] for push in pushes]

    def _reduce(self, pushes: list[KeyOperation]) -> list[Tensor]:
        """Sum the pushes over the GPUs, in one collective on a flat buffer on each."""
        by_gpu: dict[int, list[Tensor]] = {index: [] for index in self.indices}
        for push in pushes:
            local_sums: dict[int, Tensor] = {}  # A push may have several values on one GPU.
            for value in push.values:
                index = gpu.index(value)
                local_sums[index] = local_sums[index] + value if index in local_sums else value
            for index, value in local_sums.items():
                by_gpu[index].append(value)
        flats = [_flatten(tensors) for tensors in by_gpu.values()]
        if len(pushes) == 1:  # Then the root's may be the caller's own memory.
            flats[0] = flats[0].clone()
        if len(flats) > 1 and flats[0].numel():
            gpu.reduce_to_first(flats)
        return _unflatten(flats[0], pushes)

    def _update(self, pushes: list[KeyOperation], sums: list[Tensor]) -> None:
        sums_by_updater: dict[Updater | None, dict[KeyEntry, Tensor]] = defaultdict(dict)
        for push, summed in zip(pushes, sums, strict=True):
            sums_by_updater[push.updater][push.entry] = summed
        for updater, key_sums in sums_by_updater.items():
            residents = [self.residents[entry] for entry in key_sums]
            if updater is None:
                copy_all([resident.value for resident in residents], list(key_sums.values()))
            elif updater.custom:
                for entry, summed in key_sums.items():
                    updater.custom(entry.key, summed, self.residents[entry].value, **updater.rule.settings)
            else:
                self._step(updater, residents, list(key_sums.values()))

    def _step(self, updater: Updater, residents: list[ResidentKey], sums: list[Tensor]) -> None:
        """Run PyTorch's own optimizer, on state in the form that a server keeps it in."""
        if updater.name not in self._optimizers:
            make: Callable[..., torch.optim.Optimizer] = updater.update_rule.optimizer_class
            self._optimizers[updater.name] = make([torch.zeros(1)])
        optimizer = self._optimizers[updater.name]
        settings = updater.rule.settings
        dtype = working_dtype(sums[0].dtype)
        parameters = [resident.value.detach().to(dtype) for resident in residents]
        optimizer.param_groups[0].update(settings, params=parameters)
        optimizer.state.clear()
        for resident, parameter, summed in zip(residents, parameters, sums, strict=True):
            _, step, buffers = _state_for(updater, resident.state, parameter)
            parameter.grad = summed.to(dtype)
            optimizer.state[parameter] = updater.update_rule.optimizer_state(settings, step, buffers)
            resident.state = State(updater.name, step + 1, buffers)

        optimizer.step()

        for resident, parameter in zip(residents, parameters, strict=True):
            for position, name in enumerate(updater.state_names):
                if name:  # An optimizer may make a buffer itself, as SGD does in its first step.
                    resident.state.planes[position] = optimizer.state[parameter][name]
            if parameter.dtype is not resident.value.dtype:
                resident.value.copy_(parameter)
        optimizer.state.clear()
        optimizer.param_groups[0]["params"] = []

    def _broadcast(self, pulls: list[KeyOperation]) -> None:
        """Copy the values to their outs, with one collective if any out is on another GPU than the root."""
        values = [self.residents[pull.entry].value for pull in pulls]
        outs_by_gpu: dict[int, list[tuple[Tensor, int]]] = defaultdict(list)  # The host's are under -1.
        for position, pull in enumerate(pulls):
            for out in pull.outs:
                outs_by_gpu[gpu.index(out)].append((out, position))

        values_by_gpu: dict[int, list[Tensor]] = {}
        if any(index in outs_by_gpu for index in self.indices[1:]):
            flat = _flatten(values)
            if flat.numel():
                flats = [flat, *(torch.empty_like(flat, device=device) for device in self.devices[1:])]
                gpu.broadcast_from_first(flats)
                for index, received in zip(self.indices, flats, strict=True):
                    values_by_gpu[index] = _unflatten(received, pulls)
        for index, outs in outs_by_gpu.items():
            sources = values_by_gpu.get(index, values)
            copy_all([out for out, _ in outs], [sources[position] for _, position in outs])


def _wait_for_callers(streams: Sequence[torch.Stream], operations: list[KeyOperation]) -> None:
    """Order each GPU's stream after the streams on which the operations were called."""
    distinct = {id(operation.streams): operation.streams for operation in operations}  # One for each call.
    for caller_streams in distinct.values():
        for stream, caller_stream in zip(streams, caller_streams, strict=True):
            if stream != caller_stream:
                stream.wait_stream(caller_stream)


def _state_for(updater: Updater, state: State, parameter: Tensor) -> State:
    """The state that an updater goes on from: fresh if it was another optimizer's, and with all buffers."""
    if state.optimizer != updater.name:
        state = State(updater.name, 0, [])
    num_missing = updater.num_buffers - len(state.planes)
    added = [torch.full_like(parameter, updater.initial_state) for _ in range(num_missing)]
    return state._replace(planes=[*state.planes, *added])


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    """The tensors' elements in one contiguous vector. A single contiguous tensor is not copied."""
    if len(tensors) == 1:
        return tensors[0].contiguous().view(-1)
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _unflatten(flat: Tensor, operations: Sequence[KeyOperation]) -> list[Tensor]:
    """Views of a flat vector, with the shape of each operation's key."""
    shapes = [operation.entry.shape for operation in operations]
    parts = flat.split([shape.numel() for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
