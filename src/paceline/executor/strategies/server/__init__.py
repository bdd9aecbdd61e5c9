"""The "parameter_server" strategy: gradients go to a KVStore, which updates, and parameters come back.

- `strategy`: its part of the step's graph.
- `update`: the pushes and pulls of one step.
- `keys`: the parameters as keys of the store.
- `optimizer_state`: shows the servers' optimizer state in `optimizer.state`.
- `staleness`: bounds how far asynchronous ranks may drift apart.
"""
