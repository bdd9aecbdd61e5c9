"""The dependency graph that orders the executor's step, a store's calls and a program's operators.

- `ssa`: operations on versioned variables, and the edges that follow from them.
- `ready_queue`: which operations may start.
- `scheduler`: runs a fixed graph many times, and passes values along its edges.
- `online`: orders operations that arrive while others run.
- `chains`: merges operations that must run one after another anyway.
- `trace`: records when operations ran.
"""
