"""A step's gradients, from this rank's backward pass to the joint gradient.

- `buckets`: where each parameter's gradient lies in flat memory.
- `local`: runs the backward pass, and collects this rank's gradients there.
- `metadata`: tells every rank which parameters have a gradient on which ranks.
- `all_reduce`: sums a bucket over the ranks, with or without compression.
- `reducers`: when buckets are summed, which is after the backward pass or during it.
- `joint`: the summed gradients, and their clipping.
- `placeholders`: what `.grad` holds while a fused gradient waits for `optimizer.step`.
- `amp`: loss scaling for float16.
"""
