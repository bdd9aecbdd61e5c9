"""The intermediate representation of a program: blocks of steps in SSA form.

- `nodes`: the program, its blocks and their steps.
- `trees`: the nested arguments and results of steps, which refer to values by name.
- `sizes`: expressions in the sizes that may vary.
- `operators`: what a step's operation may be, and the groups into which operators fall.
- `aliasing`: what each step reads and writes.
- `signature`: checks a call's inputs against what the capture assumed.
- `weights`: the parameters, buffers and constants.
"""
