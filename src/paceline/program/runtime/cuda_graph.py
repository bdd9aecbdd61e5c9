"""A program recorded as CUDA graphs, one for each pass, which replay with a single launch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from paceline import gpu
from paceline._torch.tensors import VERSION_COUNTER, versions
from paceline.errors import PacelineError
from paceline.program.ir import operators
from paceline.program.ir.nodes import NUMBER, Block
from paceline.program.ir.trees import match, referenced_names, substitute
from paceline.program.runtime.plans import Planner

_SYNCHRONIZING_OPERATORS = ("item", "_local_scalar_dense", "nonzero")


class CudaGraph:
    """A recorded program. Call it as the program, on tensors like those that it was recorded with.

    One thread may use it at a time. `Program.cuda_graph` makes one.
    """

    def __init__(self, program: nn.Module, planner: Planner, inputs: Sequence[Tensor]) -> None:
        _check_inputs(inputs)
        _check_recordable(planner.ir.block)
        self._signature = planner.signature
        self._weight_slots = list(planner.weight_slots.values())
        self._parameters = list(program.parameters())
        self._results = planner.ir.block.results
        self._result_names = referenced_names(self._results)
        self._call_count = 0
        self._recorded_conditions = self._conditions(inputs)
        self._replay = _record(program, planner, inputs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Replay the forward pass. The results are copies, and can be backpropagated until the next call.

        Raises:
            ValueError: The inputs, the weights' memory or a mode differs from the recording's.
        """
        inputs = self._signature.flatten(args, kwargs)
        conditions = self._conditions(inputs)
        if conditions != self._recorded_conditions:
            changed = next(name for name, now in conditions.items() if now != self._recorded_conditions[name])
            raise ValueError(f"{changed} must be as when this CUDA graph was recorded. Record another.")
        if torch.is_grad_enabled():
            for parameter in self._parameters:
                if parameter.grad is not None:  # It may be the graph's own memory, which a replay overwrites.
                    parameter.grad = parameter.grad.clone()
        self._call_count += 1
        outputs = self._replay(*map(_with_own_gradient, inputs))
        for output in outputs:
            if output.requires_grad:
                output.register_hook(partial(self._require_latest, self._call_count))
        copies = {name: output.clone() for name, output in zip(self._result_names, outputs, strict=True)}
        return substitute(self._results, copies.__getitem__)

    def _conditions(self, inputs: Sequence[Tensor]) -> dict[str, Any]:
        """All that a recording fixes, by what an error calls it."""
        return {
            "The inputs' shapes, dtypes and devices": [(t.shape, t.dtype, t.device) for t in inputs],
            "Grad mode": torch.is_grad_enabled(),
            "What requires a gradient": [t.requires_grad for t in (*inputs, *self._parameters)],
            "Autocast": torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            "The weights' memory": [slot.tensors[slot.key].data_ptr() for slot in self._weight_slots],
        }

    def _require_latest(self, call_number: int, _gradient: Tensor) -> None:
        if call_number != self._call_count:
            raise PacelineError("A CUDA graph keeps one call's activations: backpropagate before the next.")


class _FlatProgram(nn.Module):
    """The program as a module from tensors to a tuple of tensors, which runs on one thread."""

    def __init__(self, program: nn.Module, planner: Planner, examples: Sequence[Tensor]) -> None:
        super().__init__()
        self.program = program  # So that the recording finds its parameters.
        self._results = planner.ir.block.results
        self._run = planner.runner(examples, fetch=None, reuse_memory=False, threads=1)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """The tensors of the program's result."""
        return tuple(match(self._results, self._run(*inputs), "the result"))


def _record(program: nn.Module, planner: Planner, inputs: Sequence[Tensor]) -> Callable[..., Any]:
    examples = [each.detach().contiguous().clone().requires_grad_(each.requires_grad) for each in inputs]
    versions_before = versions(examples)
    saved_buffers = {buffer: buffer.clone() for buffer in program.buffers()}
    try:
        replay = gpu.graphed(_FlatProgram(program, planner, examples), examples)
    finally:  # Warming up has run the program.
        for buffer, saved in saved_buffers.items():
            buffer.data.copy_(saved)
    if VERSION_COUNTER.is_available:
        mutates_inputs = versions(examples) != versions_before
    else:
        mutates_inputs = planner.plan(fetch=None, reuse_memory=False).mutates_inputs
    if mutates_inputs:
        raise ValueError("This program changes an input in place, and a CUDA graph works on copies.")
    return replay


def _with_own_gradient(tensor: Tensor) -> Tensor:
    """Autograd would keep the graph's memory as an input's `.grad`, and the next replay overwrite it."""
    if tensor.requires_grad and torch.is_grad_enabled():
        tensor = tensor.view_as(tensor)
        tensor.register_hook(lambda gradient: None if gradient is None else gradient.clone())
    return tensor


def _check_inputs(inputs: Sequence[Tensor]) -> None:
    if not inputs or not all(map(gpu.holds, inputs)):
        raise ValueError("A CUDA graph needs inputs that are all on a GPU.")
    if torch.is_inference_mode_enabled():
        raise ValueError("Record a CUDA graph under torch.no_grad(), not in inference mode.")


def _check_recordable(block: Block) -> None:
    value_types = block.value_types()
    for name in referenced_names(block.results):
        types = value_types[name]
        if len(types) != 1 or types[0].dtype == NUMBER:
            raise ValueError("A CUDA graph gives only tensors, and this program computes another result.")
    has_other_ranks = dist.is_initialized() and dist.get_world_size() > 1
    for step in block.all_steps():
        if step.op in ("cond", "while_loop") or operators.base_name(step.op) in _SYNCHRONIZING_OPERATORS:
            raise ValueError(f"A CUDA graph cannot hold a step that the host must wait for: {step}")
        if has_other_ranks and operators.is_training_batch_norm(step):
            raise ValueError("A CUDA graph cannot hold batch norm that trains in a job of several ranks.")
