"""Runs programs.

- `plans`: makes and keeps the function that runs a program for given inputs. Start here.
- `fetch` and `memory_reuse`: passes that rewrite a block before it is compiled.
- `codegen`: compiles steps to a Python function. `dispatch` finds the callable for each.
- `cost_model`: estimates whether threads would pay. `threaded` runs independent branches on them.
- `cuda_graph`: records a program, to replay it with one launch.
"""
