"""Layers whose result or state depends on the whole batch. They see the joint batch, not this rank's share.

PyTorch's own layers are covered by replacing functions while an executor is open, so that the model stays as
it is: it copies, pickles and saves as before, and layers derived from PyTorch's are covered too.

- `patches`: which replacements an executor makes. `scope`: when a replacement involves the other ranks.
- `batch_norm`, `instance_norm`, `observers`, `max_norm`: one kind of layer each. `batch_norm_math` has the
  arithmetic of the first, and `batch_norm_operators` its form for `torch.compile`.
- `whole_batch`: any other module. `joint_arguments` gathers its arguments, and `own_rows` splits its outputs.
"""
