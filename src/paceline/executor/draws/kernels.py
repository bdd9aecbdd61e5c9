"""Intercepts PyTorch's draws at their kernels, which every public function and TorchScript come down to.

Dropout's kernel, `bernoulli_` with one probability, is left alone: it is taken to draw for each sample.
"""

import functools
from typing import Any

import torch
import xxhash
from torch import Generator, Tensor

from paceline import gpu
from paceline.executor.draws import source
from paceline.executor.draws.seeds import SEEDS, Shape
from paceline.kernels.overrides import Kernel
from paceline.rng import STREAMS
from paceline.util.callsite import program_frames

_INT64_MIN = -(1 << 63)
_IN_PLACE = (
    "uniform_ normal_ random_ random_.from random_.to bernoulli_.Tensor exponential_ geometric_ log_normal_ "
    "cauchy_"
)
_ELEMENTWISE = "normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor"
_GENERATOR_LAST = {"poisson": 1, "_standard_gamma": 1, "_sample_dirichlet": 1, "binomial": 2}  # Its index.


def has_generator(name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Whether a call of one of `KERNELS` names its generator, and so does not draw from the global one."""
    return bool(options.get("generator")) or len(arguments) > _GENERATOR_LAST.get(name, len(arguments))


def _draw(name: str, original: Kernel, *arguments: Any, **options: Any) -> Any:
    is_exempt = has_generator(name, arguments, options) or _seeds_compiled_code(name, arguments)
    if is_exempt or not STREAMS.is_in_iteration():
        return original(*arguments, **options)
    tensor = arguments[0] if isinstance(arguments[0], Tensor) else arguments[1]
    own = gpu.generator() if tensor.is_cuda else torch.default_generator
    if own is None or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
        return original(*arguments, **options)
    seed = SEEDS.choose("torch", _shape(name, tensor, arguments), functools.partial(_position, own), tensor)
    if seed is None:
        return original(*arguments, **options)
    _advance(own, tensor.device)
    return original(*arguments, **options | {"generator": Generator(tensor.device).manual_seed(seed)})


def _seeds_compiled_code(name: str, arguments: tuple[Any, ...]) -> bool:
    """Whether this is how `torch.compile` draws the seed of a graph's dropout masks."""
    return name == "random_.from" and arguments[1] == _INT64_MIN


def _shape(name: str, tensor: Tensor, arguments: tuple[Any, ...]) -> Shape:
    """The shape of a draw, in which a vector of Dirichlet weights counts as one number."""
    shape = tuple(tensor.shape)
    if name == "multinomial":
        return (*shape[:-1], arguments[1])
    if name == "normal.Tensor_Tensor":
        return tuple(torch.broadcast_shapes(shape, arguments[1].shape))
    if name == "_sample_dirichlet":
        frame = next(program_frames(), None)
        is_lambda = shape == (1, 2) and frame and not source.has_arguments(frame)  # Beta([a], [a]).sample()
        return () if is_lambda else shape[:-1]
    return shape


def _position(generator: Generator) -> int:
    return xxhash.xxh3_64_intdigest(generator.get_state().numpy().data)


def _advance(generator: Generator, device: torch.device) -> None:
    torch.empty(1, dtype=torch.float32, device=device).bernoulli_(0.5, generator=generator)


KERNELS: dict[str, Kernel] = {
    name: functools.partial(_draw, name)
    for name in (*_IN_PLACE.split(), *_ELEMENTWISE.split(), *_GENERATOR_LAST, "multinomial")
}
