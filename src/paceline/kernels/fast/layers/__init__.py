"""The kernels of single layers. `x` is a layer's input and `y` its output, and `d_x` is the gradient of `x`.

- `attention`: scaled dot-product attention.
- `softmax`: softmax and log-softmax.
- `batch_norm`, `layer_norm`: normalisation. The first also has the parts of synchronised batch norm.
- `tanh`: tanh and GELU's approximation by it.
- `dropout`: the random mask.
- `indexing`: `matrix[ids]`, its gradient, and the gradient of `nn.Embedding`.
"""
