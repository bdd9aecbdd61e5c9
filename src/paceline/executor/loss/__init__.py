"""Weights each rank's loss by what it is a mean over, so that their sum is one process's loss.

- `local_loss`: one rank's loss, with its counts, and the seeding of its backward pass.
- `weighting`: converts all ranks' counts into those seeds.
- `autograd_terms`: reads a loss's means and their counts from its autograd graph.
- `nodes`: classifies that graph's nodes.
- `term_values`: remembers each mean's value, for the joint loss that a step returns.
"""
