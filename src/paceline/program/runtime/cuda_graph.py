"""A program recorded as CUDA graphs, one for each pass, which replay with a single launch."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from paceline import gpu
from paceline.errors import PacelineError
from paceline.program.ir import operators
from paceline.program.ir.nodes import NUMBER, filled, matched, names_in

if TYPE_CHECKING:
    from paceline.program.program import Program


class CudaGraph:
    """Call it as the program, on tensors like those it was recorded with. One thread may at a time."""

    def __init__(self, program: "Program", args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        tensors = program.signature.tensors(args, kwargs)
        _check(program, tensors)
        self._program, self._calls = program, 0
        self._homes, self._parameters = list(program._places.values()), list(program.parameters())
        self._results = program.description.block.results
        self._names = names_in(self._results)
        self._recorded = self._conditions(tensors)
        examples = [
            tensor.detach().contiguous().clone().requires_grad_(tensor.requires_grad) for tensor in tensors
        ]
        versions = [example._version for example in examples]
        buffers = {buffer: buffer.clone() for buffer in program.buffers()}
        try:
            self._replay = gpu.graphed(_InOrder(program, examples), examples)
        finally:  # Warming up has run it.
            for buffer, before in buffers.items():
                buffer.data.copy_(before)
        if versions != [example._version for example in examples]:
            raise ValueError("This program changes an input in place, and a CUDA graph works on copies.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = self._program.signature.tensors(args, kwargs)
        if (conditions := self._conditions(tensors)) != self._recorded:
            changed = next(name for name, now in conditions.items() if now != self._recorded[name])
            raise ValueError(f"{changed} must be as when this CUDA graph was recorded. Record another.")
        for parameter in self._parameters if torch.is_grad_enabled() else ():
            if parameter.grad is not None:  # It may be the graph's own memory, which a replay overwrites.
                parameter.grad = parameter.grad.clone()
        self._calls += 1
        outputs = self._replay(*map(_with_own_gradient, tensors))
        for output in outputs:
            if output.requires_grad:
                output.register_hook(partial(self._require_latest, self._calls))
        copies = {name: output.clone() for name, output in zip(self._names, outputs, strict=True)}
        return filled(self._results, copies.__getitem__)

    def _conditions(self, tensors: Sequence[Tensor]) -> dict[str, Any]:
        return {
            "The inputs' shapes, dtypes and devices": [(t.shape, t.dtype, t.device) for t in tensors],
            "Grad mode": torch.is_grad_enabled(),
            "What requires a gradient": [t.requires_grad for t in (*tensors, *self._parameters)],
            "Autocast": torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            "The weights' memory": [home[key].data_ptr() for home, key in self._homes],
        }

    def _require_latest(self, call: int, _gradient: Tensor) -> None:
        if call != self._calls:
            raise PacelineError("A CUDA graph keeps one call's activations: backpropagate before the next.")


class _InOrder(nn.Module):
    """The program as a function from tensors to tensors, on one thread."""

    def __init__(self, program: "Program", examples: Sequence[Tensor]) -> None:
        super().__init__()
        self.program, self._run = program, program._runner(None, False, examples, threads=1)

    def forward(self, *tensors: Tensor) -> Any:
        return tuple(matched(self.program.description.block.results, self._run(*tensors), "the result"))


def _with_own_gradient(tensor: Tensor) -> Tensor:
    """Autograd would keep the graph's memory as an input's `.grad`, and the next replay overwrite it."""
    if tensor.requires_grad and torch.is_grad_enabled():
        tensor = tensor.view_as(tensor)
        tensor.register_hook(lambda gradient: None if gradient is None else gradient.clone())
    return tensor


def _check(program: "Program", tensors: Sequence[Tensor]) -> None:
    if not tensors or not all(map(gpu.holds, tensors)):
        raise ValueError("A CUDA graph needs inputs that are all on a GPU.")
    if torch.is_inference_mode_enabled():
        raise ValueError("Record a CUDA graph under torch.no_grad(), not in inference mode.")
    block = program.description.block
    forms = block.forms()
    if any([form.dtype != NUMBER for form in forms[name]] != [True] for name in names_in(block.results)):
        raise ValueError("A CUDA graph gives only tensors, and this program computes another result.")
    is_shared = dist.is_initialized() and dist.get_world_size() > 1
    for step in block.all_steps():
        family = operators.family(step.op)
        if step.op in ("cond", "while_loop") or family in ("item", "_local_scalar_dense", "nonzero"):
            raise ValueError(f"A CUDA graph cannot hold a step that the host must wait for: {step}")
        if is_shared and family == "batch_norm" and operators.arguments(step)["training"]:
            raise ValueError("A CUDA graph cannot hold batch norm that trains in a job of several ranks.")
