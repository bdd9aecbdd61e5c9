"""Seeds each rank's backward pass, so that the sum of the ranks' gradients is one process's gradient.

A loss is a function of *sums* over samples. Each rank records its sums and that function. The ranks add up
their sums, evaluate the function on the totals, and seed each sum with the function's derivative.

- `recording/`: records the sums, and what the program computes from them, during the forward pass.
- `formula`: the part of that record which one loss depends on, and its evaluation. `scalars`: a
  fast path for that.
- `counts`: tells a count, such as `len(x)`, from a constant.
- `local_loss`: one rank's loss, and its backward pass.
- `solution`: the joint loss and its derivatives, from all ranks' sums.
- `same_formula`, `branches`: a rank's seeds, where ranks have computed the same terms, or different ones.
- `accumulation`: micro-batches, whose backward passes run before the totals are known.
- `weighting`: chooses among these in each step. `exchange`: what ranks tell each other for that.
- `joint_loss`: the number that a step returns.
"""
