"""Two-dimensional convolution and pooling.

Throughout, `x` is the input, `w` the weight and `y` the output, and `d_x` is the gradient of `x`.

- `convolution`: the replacements of the operators, which choose an algorithm for each call.
- `winograd`: 3x3 convolutions with stride 1.
- `im2col`: strided convolutions, as one matrix product.
- `depthwise`: the gradients of depthwise convolutions.
- `pooling`: max pooling.
- `blocked_layout`: feature maps with a channel in each vector lane, for the last two.
"""
