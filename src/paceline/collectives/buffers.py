"""Turns users' tensors, of any strides, into the contiguous buffers that transports move."""

from collections.abc import Callable, Sequence

import torch

from paceline import gpu
from paceline.kernels.dtypes import FORMATS, dtype_name

_BITWISE, _ARITHMETIC = ("band", "bor", "bxor"), ("sum", "avg", "product", "min", "max")
_PLAIN_TYPES, _STRIDED = (torch.Tensor, torch.nn.Parameter), torch.strided

# The dtypes and reductions that kernels do as they are.
NATIVE = frozenset(
    (dtype, op)
    for dtype in FORMATS
    for op in (*_ARITHMETIC, *(() if dtype.is_floating_point else _BITWISE))
    if dtype != torch.bool or op not in ("sum", "avg")
)


def is_ready(tensor: torch.Tensor) -> bool:
    """Whether a tensor's memory is exactly its values, in order."""
    return (
        tensor.is_cpu
        and tensor.layout is _STRIDED
        and tensor.is_contiguous()
        and type(tensor) in _PLAIN_TYPES
        and not (tensor.is_neg() or tensor.is_conj())
    )


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    return -first.nbytes < first.data_ptr() - second.data_ptr() < second.nbytes


class Buffers:
    """The buffers of one call. With an `op`, they hold a dtype in which kernels can do that reduction."""

    is_on_gpu = False

    def __init__(self, name: str, dtype: torch.dtype, op: str = "") -> None:
        self._name, self._given_dtype, self.dtype, self.op = name, dtype, dtype, op
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        if not op or (dtype, op) in NATIVE:
            return
        if dtype == torch.bool and op == "sum":
            self.op = "bor"
        elif dtype.is_complex and op in ("sum", "avg"):
            self.dtype = torch.promote_types(dtype.to_real(), torch.float32)
        elif dtype.is_floating_point and op in _ARITHMETIC:
            self.dtype = torch.float32
        else:
            raise TypeError(f"{name} cannot take the {op} of {dtype_name(dtype)} tensors.")

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype is self._given_dtype is self.dtype and is_ready(tensor):
            return tensor
        return self._plain(tensor).resolve_conj().resolve_neg().to(self.dtype).contiguous()

    def write(self, tensor: torch.Tensor) -> torch.Tensor:
        """A buffer with the tensor's values, whose final contents `finish` puts into the tensor."""
        buffer = self.read(tensor)
        if buffer is not tensor and not (self.is_on_gpu and buffer.data_ptr() == tensor.data_ptr()):
            if any(step == 0 and size > 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True)):
                raise ValueError(
                    f"{self._name} cannot write to an expanded tensor: its elements share memory."
                )
            self._copies.append((self._plain(tensor), buffer))
        return buffer

    def parts(
        self, tensors: Sequence[torch.Tensor], ranks: int, convert: Callable[[torch.Tensor], torch.Tensor]
    ) -> list[torch.Tensor]:
        if len(tensors) != ranks:
            raise ValueError(
                f"{self._name} needs a tensor for each of {ranks} ranks, but got {len(tensors)}."
            )
        return [convert(tensor) for tensor in tensors]

    @property
    def finish(self) -> Callable[[], None] | None:
        return self._copy_back if self._copies else None

    def _copy_back(self) -> None:
        with torch.inference_mode():
            for tensor, buffer in self._copies:
                tensor.copy_(buffer)

    def _plain(self, tensor: torch.Tensor) -> torch.Tensor:
        if gpu.holds(tensor):
            self.is_on_gpu = True
        elif not tensor.is_cpu:
            raise TypeError(f"{self._name} takes CUDA or CPU tensors, but got one on {tensor.device}.")
        if tensor.layout is not torch.strided:
            raise TypeError(f"{self._name} takes dense tensors, but got layout {tensor.layout}.")
        if tensor.dtype != self._given_dtype:
            dtypes = f"{dtype_name(self._given_dtype)} and {dtype_name(tensor.dtype)}"
            raise TypeError(f"{self._name} takes tensors of one dtype, but got {dtypes}.")
        if hasattr(tensor, "trigger_wait"):  # The pending result of a functional collective.
            tensor = tensor.trigger_wait()
        if tensor.numel() and not tensor.data_ptr():
            raise TypeError(
                f"{self._name} takes tensors that hold their own data, not {type(tensor).__name__}."
            )
        plain = tensor.data.as_subclass(torch.Tensor)
        return torch.view_as_real(plain) if self.op and plain.is_complex() else plain
