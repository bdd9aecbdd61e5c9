"""`executor.batches`: gives each rank its share of every joint batch, and knows which share is in use.

- `batches`: the loop, which picks one of the sources below.
- `loaders`: shares of a `DataLoader`, by splitting the `indices` that its sampler draws.
- `subclasses`: the same for a loader with its own `__iter__`.
- `by_length`: shares of samples of similar length, which ranks trade before collating.
- `checks`: whether ranks have the same data set, and what to do if its loader mixes samples.
- `ready_made`: shares of batches that are already collated, which `split_batch` cuts.
- `digests`: compares values between ranks. `containers` looks inside them.
- `share`: a share and its context (filler or not, size, order).
- `batch_context`: the process's open and kept loops.
- `attribution`: the rules by which a loss, or any other tensor, is tied to its share.
- `loop`: one loop's record of the shares that the program may be using.
- `tracked_tensor`: carries a context through computations, where batches are read ahead, skipped or kept.
- `observer`: tells the watched steps when the program's own code runs.
- `totals`: keeps fillers out of sums over ranks, torchmetrics' included.
- `repeated_work`: warns a program that does without `batches`.
"""
