"""Compiled numerical loops, written with `paceline.jit`.

- `reduce`: the elementwise reductions behind the collectives and the parameter server's sums.
- `compress`: gradient compression. `compress_triton` is its two-bit form for GPUs.
- `optim/`: the update rules of `torch.optim`, and their registry.
- `embedding/`: the hash index and the storage of embedding tables, and gathers and sums of rows.
- `fast/`: faster CPU kernels for PyTorch's own operators. `overrides` installs them in its dispatcher.
- `dtypes`: how compiled code reads and writes each of PyTorch's dtypes.
"""
