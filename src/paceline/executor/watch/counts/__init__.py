"""Follows the Python numbers that depend on the share, such as `len(x)` and `mask.sum().item()`.

- `numbers`: ints and floats that know how they grow with the share.
- `conversions`: finds them again after `float`, `max`, `math` or NumPy has made them plain.
- `bindings`: the expressions that variables were given.
- `comparisons`: what a branch on one of them decides.
"""
