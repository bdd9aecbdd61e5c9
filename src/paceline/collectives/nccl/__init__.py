"""Collectives on GPU tensors.

- `transport`: `GpuCollectives`, which launches on NCCL and compares the ranks' calls in the background.
- `calls`: translates a `CollectiveCall` into NCCL's collectives.
"""
