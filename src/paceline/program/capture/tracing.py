"""Traces a module with `torch.export`, in whichever way keeps the size of its batch free."""

import contextlib
import inspect
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from paceline._torch import export
from paceline.program.capture import lowering, small_sizes
from paceline.program.ir.nodes import ProgramIR
from paceline.program.ir.signature import InputSignature
from paceline.program.ir.weights import ProgramWeight

logger = logging.getLogger(__name__)


class Capture(NamedTuple):
    """A captured module: its IR, and its weights by path."""

    ir: ProgramIR
    weights: dict[str, ProgramWeight]


def capture(
    module: nn.Module, example: Any, free_dims: Sequence[int], instantiate: Callable[..., nn.Module]
) -> Capture:
    """Capture `module`. The first three arguments are those of `Program.capture`.

    `instantiate(ir, weights)` makes a program to run, for the comparisons of `small_sizes`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"A program is captured from a torch.nn.Module, not {type(module).__name__}.")
    if not isinstance(example, Tensor | tuple | list | Mapping):
        raise TypeError(f"Example inputs are a tensor, a tuple or a dict, not {type(example).__name__}.")
    if not all(type(dim) is int and dim >= 0 for dim in free_dims):
        raise ValueError(f"free_dims counts dimensions from 0, and cannot be {free_dims!r}.")
    export.EXPORT.require()
    with export.CAPTURE_LOCK:  # Not only for the traces: `small_sizes` runs the module after them.
        return _capture(module, example, free_dims, instantiate)


def _capture(
    module: nn.Module, example: Any, free_dims: Sequence[int], instantiate: Callable[..., nn.Module]
) -> Capture:
    args, kwargs = _as_arguments(module, example)

    def trace(double_batch: bool) -> Capture:
        with small_sizes.recording_special_sizes() as special_sizes:
            exported = _export_with_free_batch(module, (args, kwargs), free_dims, double_batch)
            ir = lowering.lower(exported, _positional_names(module, len(args)), module.training)
        weights = lowering.weights_of(exported)
        if special_sizes:
            small_sizes.add_guards(ir, special_sizes, module, instantiate(ir, weights), (args, kwargs))
        return Capture(ir, weights)

    # Tracing takes a size of 1 for a constant, so a batch of one is first tried as two rows.
    if 0 in free_dims and _batch_size((args, kwargs)) == 1:
        try:
            doubled = trace(double_batch=True)
            signature = InputSignature(doubled.ir)
            signature.bind_sizes(signature.flatten(args, kwargs))
            return doubled
        except Exception as error:
            logger.info("The program's batch is fixed at one, since two rows cannot stand for it: %r", error)
    return trace(double_batch=False)


def _as_arguments(module: nn.Module, example: Any) -> tuple[tuple, dict[str, Any]]:
    """The example as `args` and `kwargs`, with the latter in the order in which `forward` declares them."""
    declared = inspect.signature(module.forward)
    if isinstance(example, Mapping):
        declared.bind(**example)
        order = {name: index for index, name in enumerate(declared.parameters)}
        return (), {
            name: example[name] for name in sorted(example, key=lambda name: order.get(name, len(order)))
        }
    args = (example,) if isinstance(example, Tensor) else tuple(example)
    declared.bind(*args)
    return args, {}


def _positional_names(module: nn.Module, count: int) -> list[str]:
    """The names of the first `count` arguments of `forward`."""
    parameters = inspect.signature(module.forward).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return names[:count] + [f"args[{index}]" for index in range(len(names), count)]


def _batch_size(inputs: Any) -> int | None:
    return next((len(tensor) for tensor in export.input_tensors(inputs) if tensor.dim()), None)


def _export_with_free_batch(
    module: nn.Module, inputs: Any, free_dims: Sequence[int], double_batch: bool
) -> ExportedProgram:
    def traceable_copy(tensor: Tensor) -> Tensor:
        if double_batch and tensor.shape[:1] == (1,):
            tensor = torch.cat([tensor, tensor])
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"The tensor attributes? \S*_flat_weights")  # Of every nn.LSTM.
        inputs = export.map_input_tensors(traceable_copy, inputs)
        exported = _export(module, inputs, free_dims, strict=False)
        if 0 in free_dims and not lowering.has_free_batch(exported):
            with contextlib.suppress(Exception):  # Only Dynamo keeps `len(x)` free, but it traces less.
                by_dynamo = _export(module, inputs, free_dims, strict=True)
                if lowering.has_free_batch(by_dynamo):
                    logger.debug("Traced %s with Dynamo, to keep its batch free.", type(module).__name__)
                    return by_dynamo
        return exported


def _export(module: nn.Module, inputs: Any, free_dims: Sequence[int], strict: bool) -> ExportedProgram:
    args, kwargs = inputs
    shapes: Any = ShapesCollection()
    for tensor in export.input_tensors(inputs):
        shapes[tensor] = {dim: Dim.AUTO for dim in free_dims if dim < tensor.dim()}
    with export.recording_contiguous():
        return torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=strict)
