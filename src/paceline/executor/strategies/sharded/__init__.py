"""The sharded optimizer, behind "reduce" and "auto": ZeRO's idea, in shared memory and in one pass.

Each rank takes one slice of the parameters. Block by block it sums all ranks' gradients, runs the optimizer's
update rule, and writes the new values to every rank's replica. Optimizer state lies once on each host.

- `strategy`: which parameters are updated this way. They are called fused.
- `update`: drives the pass. `kernel` is its compiled loop.
- `shared_state`: keeps the replicas and the optimizer's state in shared memory.
- `sparse_update`: the same rules on the rows that a sparse gradient names.
"""
