"""Turns users' tensors, of any strides, into the contiguous buffers that transports move."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from paceline import gpu
from paceline._torch.distributed import resolve_async
from paceline.collectives.call import NO_OP
from paceline.collectives.transport import Finish
from paceline.kernels.dtypes import FORMATS, dtype_name

_BITWISE = ("band", "bor", "bxor")
_ARITHMETIC = ("sum", "avg", "product", "min", "max")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_STRIDED = torch.strided


def _native_ops(dtype: torch.dtype) -> tuple[str, ...]:
    if dtype.is_floating_point:
        return _ARITHMETIC
    if dtype == torch.bool:
        return ("product", "min", "max", *_BITWISE)
    return _ARITHMETIC + _BITWISE


# The pairs of a dtype and a reduction that the kernels handle without conversion.
NATIVE_REDUCTIONS = frozenset((dtype, op) for dtype in FORMATS for op in _native_ops(dtype))


def is_ready(tensor: Tensor) -> bool:
    """Whether a tensor can serve as a buffer as it is: its memory is exactly its values, in order."""
    return (
        tensor.is_cpu
        and tensor.layout is _STRIDED
        and tensor.is_contiguous()
        and type(tensor) in _PLAIN_TYPES
        and not (tensor.is_neg() or tensor.is_conj())
    )


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two contiguous tensors share any memory."""
    return -first.nbytes < first.data_ptr() - second.data_ptr() < second.nbytes


class CallBuffers:
    """Makes the buffers of one call: the tensors themselves where possible, and otherwise copies.

    Args:
        name: The call's name, for errors.
        dtype: The dtype that all of its tensors must have.
        op: Its reduction, if it has one.

    Attributes:
        dtype: The buffers' dtype, which is one in which the kernels can do the reduction.
        op: The reduction to apply to the buffers.
        is_on_gpu: Whether a tensor seen so far was on a GPU.
    """

    is_on_gpu = False

    def __init__(self, name: str, dtype: torch.dtype, op: str = NO_OP) -> None:
        self.dtype = dtype
        self.op = op
        self._name = name
        self._tensor_dtype = dtype
        self._copies: list[tuple[Tensor, Tensor]] = []
        if not op or (dtype, op) in NATIVE_REDUCTIONS:
            return
        if dtype == torch.bool and op == "sum":
            self.op = "bor"
        elif dtype.is_complex and op in ("sum", "avg"):
            self.dtype = torch.promote_types(dtype.to_real(), torch.float32)
        elif dtype.is_floating_point and op in _ARITHMETIC:
            self.dtype = torch.float32
        else:
            raise TypeError(f"{name} cannot take the {op} of {dtype_name(dtype)} tensors.")

    def input(self, tensor: Tensor) -> Tensor:
        """A buffer with the tensor's values."""
        if tensor.dtype is self._tensor_dtype is self.dtype and is_ready(tensor):
            return tensor
        return self._checked(tensor).resolve_conj().resolve_neg().to(self.dtype).contiguous()

    def output(self, tensor: Tensor) -> Tensor:
        """A buffer with the tensor's values, whose final contents `finish` puts into the tensor."""
        buffer = self.input(tensor)
        if buffer is not tensor and not (self.is_on_gpu and buffer.data_ptr() == tensor.data_ptr()):
            if any(step == 0 and size > 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True)):
                raise ValueError(
                    f"{self._name} cannot write to an expanded tensor: its elements share memory."
                )
            self._copies.append((self._checked(tensor), buffer))
        return buffer

    def per_rank(
        self, tensors: Sequence[Tensor], ranks: int, convert: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        """The buffers for a list with a tensor for each rank. `convert` is `input` or `output`."""
        if len(tensors) != ranks:
            raise ValueError(
                f"{self._name} needs a tensor for each of {ranks} ranks, but got {len(tensors)}."
            )
        return [convert(tensor) for tensor in tensors]

    @property
    def finish(self) -> Finish | None:
        """What copies the results into the outputs. None if they are their own buffers."""
        return self._copy_back if self._copies else None

    def _copy_back(self) -> None:
        with torch.inference_mode():
            for tensor, buffer in self._copies:
                tensor.copy_(buffer)

    def _checked(self, tensor: Tensor) -> Tensor:
        """A plain `Tensor` that views `tensor`, outside autograd. Raises `TypeError` if it cannot be used."""
        if gpu.holds(tensor):
            self.is_on_gpu = True
        elif not tensor.is_cpu:
            raise TypeError(f"{self._name} takes CUDA or CPU tensors, but got one on {tensor.device}.")
        if tensor.layout is not torch.strided:
            raise TypeError(f"{self._name} takes dense tensors, but got layout {tensor.layout}.")
        if tensor.dtype != self._tensor_dtype:
            dtypes = f"{dtype_name(self._tensor_dtype)} and {dtype_name(tensor.dtype)}"
            raise TypeError(f"{self._name} takes tensors of one dtype, but got {dtypes}.")
        tensor = resolve_async(tensor)
        if tensor.numel() and not tensor.data_ptr():
            raise TypeError(
                f"{self._name} takes tensors that hold their own data, not {type(tensor).__name__}."
            )
        plain = tensor.data.as_subclass(Tensor)
        return torch.view_as_real(plain) if self.op and plain.is_complex() else plain
