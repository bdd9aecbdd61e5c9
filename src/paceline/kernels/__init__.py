"""Compiled loops: reductions, update rules, compression, and faster kernels for PyTorch."""
