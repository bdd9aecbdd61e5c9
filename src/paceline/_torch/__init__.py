"""Every use of PyTorch's private API, behind plain functions. No other package names any of it.

Each module declares the names that it needs as `PrivateApi` objects, and reads none of them at import.
tests/private_api/ checks how each name behaves, and that no other package uses one.
"""
