"""`paceline check`: runs a script on one worker and on several, and finds the first difference.

In the launcher:
- `runs`: starts the runs. `journal` undoes what each does to files.
- `comparison`: the first difference between two runs' `records`, beyond the `tolerances` of rounding.
- `report`: the runs and their comparison, as the user reads them.

In a worker, which `worker` sets up. They wrap the executor from outside, so that other jobs pay nothing:
- `recorder`: records batches and steps, and stops the run. `output` records what is printed.
- `alignment`: keeps rounding errors from building up.
- `equal_draws`, `equal_loading`: give a sample the same random draws in both runs.
"""
