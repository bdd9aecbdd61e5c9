"""Faster CPU kernels of the same precision, behind PyTorch's own operators.

A module that replaces operators has a dict `KERNELS`, from an ATen overload's name to a Python function. That
function takes PyTorch's kernel as `original`, and passes it every call that is invalid or would not gain.

- `routes`: `fast_kernels`, and which operators are rerouted on this CPU. `cpu` has the facts for that.
- `matmul/`, `conv/`, `layers/`: the kernels. `widening` gives some of them 16-bit floats.
- `adaptive`: gives an operator back to PyTorch while a training loop's calls of it are too small.
- `placement`: lets a kernel write a weight's gradient straight into the executor's bucket.
- `allocator`: tunes glibc's `malloc` for the temporaries of a training step.
- `tensors`: the tests on tensors, and the thresholds, that the kernels share.
"""

from paceline.kernels.fast.routes import fast_kernels

__all__ = ["fast_kernels"]
