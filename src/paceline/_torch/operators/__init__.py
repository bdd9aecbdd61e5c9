"""ATen operators and the dispatcher: schemas, kernels, and the modes and autograd nodes that they run in."""
