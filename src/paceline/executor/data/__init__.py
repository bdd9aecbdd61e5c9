"""`executor.batches`: gives each rank its share of every joint batch, and knows which share is in use.

- `batches`: the loop, which picks one of the three sources below.
- `loaders`: shares of a `DataLoader`, by splitting its indices.
- `split_batch`: shares of a batch that is already collated.
- `by_length`: shares of samples of similar length, which ranks trade before collating.
- `share`: a share and its context (filler or not, size, order).
- `batch_context`: the rules by which a loss, or any other tensor, is tied to its share.
- `loop`: one loop's record of the shares that the program may be using.
- `tracked_tensor`: carries a context through computations, where batches are read ahead, skipped or kept.
"""
