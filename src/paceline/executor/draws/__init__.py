"""Gives all ranks the same result for a random draw that decides for the whole batch.

- `seeds`: which draws of a loop's body those are, and the seed that each is made from.
- `source`: what the program's source says of a draw, where its shape leaves a doubt.
- `interception`: turns on `kernels`, for PyTorch's draws, and `functions`, for those of NumPy and `random`.
"""
