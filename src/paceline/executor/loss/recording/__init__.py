"""Records the sums over samples in a forward pass, and the operators that turn them into a loss.

A watched step sees every operator, and learns which lines sum over samples. In other steps only the kernels
of reductions are wrapped, and only operators on their results are seen.

- `sites`: recognises a line of the program again, and holds what watched steps have learned about it.
- `nodes`: the record.
- `reductions`: how the result of each kind of reduction adds up over ranks.
- `recorder`: makes the record. `operands`: reads each operator's arguments for it.
- `thresholds`: branches on counts. `loops`: which iteration a term is from.
- `own_backward`: weights a backward pass that the program runs itself.
- `kernels`: reports reductions to the recorder in steps that are not watched.
"""
