"""Checks that splitting a loader's indices gives parts of the batches that one process would get.

- `datasets`: that all ranks have the same data set, by its `fingerprint` or by a few samples.
- `mixing`: that samples are collated independently, by trials on those of the `first_batch`.
- `padding`: which fields are padded to the longest sample, for a watched step to follow.
"""
