"""Keeps the ranks' copies of the model equal, or says where they differ.

- `broadcast`: copies one rank's tensors to the others, as at the start.
- `checker`: finds replicas that have parted. Each step compares `digests`, and `comparison` then the values.
- `data_uses`: the lines that use a parameter's `.data`, after which values are compared too.
- `outside`: parameters that the program trains, and that no executor was given.
"""
