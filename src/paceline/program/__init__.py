"""Programs: modules captured as lists of ATen operations, which can be run, saved and spread over workers.

- `program`: `Program`, which users hold.
- `ir/`: the intermediate representation, and what can be worked out from it.
- `capture/`: from a module, through `torch.export`, to the IR.
- `runtime/`: from the IR to Python functions, threads or a CUDA graph.
- `serialization/`: the file of a saved program.
- `transpiler`: `transpile`, with its master and worker.
- `independence/`: the proof, which `transpile` needs, that a program treats a batch's rows independently.
"""
