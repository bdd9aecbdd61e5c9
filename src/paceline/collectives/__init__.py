"""The `"paceline"` backend of `torch.distributed`: collectives, and send and recv.

A call passes down through:

- `process_group`, `options`: the `ProcessGroup` that PyTorch sees, and the parsing of its arguments.
- `group`, `buffers`: `Group`, which checks arguments and turns tensors into contiguous buffers.
- `call`: `CollectiveCall`, the description of a call that ranks compare.
- `call_queue`: runs a group's calls in order, on the caller's thread or in the background.
- `transport`: the interface of `shm/` (one host) and `multihost/`. Tensors on GPUs go to `nccl/` instead.

Beside those, `failures` says why a rank is gone, `sparse` sums sparse tensors, and `objects` exchanges small
Python values.
"""
