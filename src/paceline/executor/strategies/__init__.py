"""Strategies: where a step's gradients are summed, and where the optimizer runs.

- `base`: the `Strategy` interface. `registry` lists the strategies by name.
- `all_reduce`: every rank gets the joint gradient and runs the optimizer, as in DDP.
- `sharded/`: each rank sums and updates one slice of the parameters, as in ZeRO.
- `server/`: a parameter server sums and updates.
- `local_sgd`: ranks train alone for some steps, and then average what they have learned.
"""
