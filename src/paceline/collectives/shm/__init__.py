"""The transport for ranks that share memory.

- `transport`: `ShmTransport`, which owns the group's segment and runs its collectives.
- `plans`: the algorithms. Each turns a call into a list of copies and reductions, once.
- `rounds`: the compiled loop that runs any plan.
- `p2p`, `rings`: send and recv, and their compiled side.
- `liveness`: which ranks are still there.
"""
