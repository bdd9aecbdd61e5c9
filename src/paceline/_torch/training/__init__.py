"""What a training loop involves: the autograd graph, hooks, optimizers, loaders, buffers and batch norm."""
