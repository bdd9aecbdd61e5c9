"""Matrix products, from PyTorch's operators down to the vector registers.

- `products`: the replacements of `mm`, `addmm`, `bmm` and `baddbmm`, which decide what calls we take.
- `zero_rows`: leaves the rows of a gradient that are zero out of a product.
- `multiply`: divides a product of tensors among threads.
- `gemm`: the blocked product on one thread, and its micro-kernel. `blocking` has the sizes of the blocks.
- `packing`: copies of strided matrices to contiguous float32 and back. `transpose` is its inner step.
"""
