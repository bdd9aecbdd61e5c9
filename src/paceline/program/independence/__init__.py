"""Proves that a program treats the rows of a batch independently, so that the batch may be split.

- `analysis`: follows the batch through the program's blocks.
- `rules`: where each operator leaves the rows, if it keeps them apart.
"""
