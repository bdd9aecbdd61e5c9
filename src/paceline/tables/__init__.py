"""Embedding tables that grow, and whose rows live in a store.

- `modules`: `Embedding`, `EmbeddingBag` and `EmbeddingDict`, as users call them.
- `inputs`: checks a call's ids, offsets and weights.
- `routing`: removes repeated ids, and sorts the rest by server.
- `lookup`: pulls their rows, now or ahead of time.
- `autograd`: makes a module's output from those rows, and their gradient from the output's.
- `gradients`: accumulates a table's gradient until its step.
- `table`: a worker's handle on a table, which pushes that gradient.
- `default_store`: the store of the tables that are given none.
- `contents` and `saving`: read and write whole tables, for checkpoints, state dicts and export.
"""
