"""`ParallelExecutor`: data-parallel training with one process's result.

- `executor`: the class that users call. `config` has its options, and `context` what lasts while it is open.
- `step`: the graph of one training step. `variables` names the values on its edges.
- `data/`: splits each batch among the ranks.
- `draws/`: gives all ranks the same random draw where it decides for the whole batch.
- `loss/`: seeds each rank's backward pass, so that the gradients add up to the joint loss's.
- `watch/`: follows the samples through a step's operators. `watched_steps/` decides when, and acts on it.
- `grads/`: collects gradients in buckets, sums them over the ranks and clips them.
- `strategies/`: where gradients are summed and the optimizer runs.
- `consistency`, `replicas/`: keep the ranks' models and optimizers equal, or say where they differ.
- `embeddings`, `gather`, `layers/`: the parts of a model that involve other ranks.
- `optimizers`, `profiling`: what the executor reads from optimizers; `summary` and `trace`.
"""
