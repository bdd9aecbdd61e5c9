"""Every use of PyTorch's private API, behind plain functions. No other package names any of it.

- `probe`: `PrivateApi`, which finds out whether a feature's names exist.
- `training/`: what the executor needs. `operators/`: what the fast kernels and programs need.
- The other modules are each named after the part of PyTorch that they wrap.

Each module declares the names that it needs as `PrivateApi` objects, and reads none of them at import.
tests/private_api/ checks how each name behaves, and that no other package uses one.
"""
