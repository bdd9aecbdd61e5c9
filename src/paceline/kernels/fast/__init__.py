"""Faster CPU kernels of the same precision, behind PyTorch's own operators."""

from paceline.kernels.fast.routes import fast_kernels

__all__ = ["fast_kernels"]
