"""The data-parallel training step: weights, buckets, strategies and batches."""
