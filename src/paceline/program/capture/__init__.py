"""Captures a module as a program.

- `tracing`: runs `torch.export` on the example inputs.
- `lowering`: turns the exported graph into the IR.
- `small_sizes`: adds the guards on sizes of 0 and 1 that tracing leaves out.
"""
