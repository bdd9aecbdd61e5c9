"""What `srun` tells a task in its environment."""

import os
import re

_SPECIAL_STEPS = 0xFFFFFFF0  # From here on: the batch script, salloc's shell, and their like.


def is_task() -> bool:
    """A batch script and an interactive shell also have a rank and a size, but no peers."""
    step = os.environ.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < _SPECIAL_STEPS and "SLURM_PTY_PORT" not in os.environ


def step_name() -> str:
    """Differs between any two steps, also those of a requeued job."""
    parts = ("CLUSTER_NAME", "JOB_ID", "RESTART_COUNT", "STEP_ID")
    return "/".join(os.environ.get(f"SLURM_{part}", "") for part in parts)


def first_node() -> str:
    """Task 0's. The list is compressed, as in `rack[1-2]-node[08-11,15],login`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", os.environ["SLURM_STEP_NODELIST"]).split(",")[0]


def tasks_by_node() -> list[int]:
    """`2(x3),1` stands for 2, 2, 2, 1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]


def local_place() -> tuple[int, int]:
    """This task's number on its node, and how many are there."""
    return int(os.environ["SLURM_LOCALID"]), tasks_by_node()[int(os.environ["SLURM_NODEID"])]


def cpus() -> int:
    """This task's part of the step's CPUs. Its affinity tells that only where Slurm binds tasks."""
    asked = os.environ.get("SLURM_CPUS_PER_TASK")
    share = max(1, int(os.environ["SLURM_CPUS_ON_NODE"]) // local_place()[1])
    return min(int(asked), share) if asked else share
