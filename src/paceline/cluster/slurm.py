"""What `srun` tells a task in its environment."""

import os
import re

_SPECIAL_STEPS = 0xFFFFFFF0  # From here on: the batch script, salloc's shell, and their like.


def is_task() -> bool:
    """A batch script and an interactive shell also have a rank and a size, but no peers."""
    step = os.environ.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < _SPECIAL_STEPS and not _is_in_a_shell()


def step_name() -> str:
    """Differs between any two steps, also those of a requeued job."""
    parts = ("CLUSTER_NAME", "JOB_ID", "RESTART_COUNT", "STEP_ID")
    return "/".join(os.environ.get(f"SLURM_{part}", "") for part in parts)


def first_node() -> str:
    """The list is compressed, as in `rack[1-2]-node[08-11,15],login`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", os.environ["SLURM_STEP_NODELIST"]).split(",")[0]


def spans_nodes() -> bool:
    return os.environ["SLURM_STEP_NUM_NODES"] != "1"


def leads_first_node() -> bool:
    """Usually task 0, but a heterogeneous job or a host file may put that on any node."""
    return local_place()[0] == 0 and (not spans_nodes() or os.environ["SLURMD_NODENAME"] == first_node())


def local_place() -> tuple[int, int]:
    """This task's number on its node, and how many are there."""
    return int(os.environ["SLURM_LOCALID"]), len(os.environ["SLURM_GTIDS"].split(","))


def cpus() -> int:
    """This task's part of the step's CPUs. Its affinity tells that only where Slurm binds tasks."""
    asked = os.environ.get("SLURM_CPUS_PER_TASK")
    share = max(1, int(os.environ["SLURM_CPUS_ON_NODE"]) // local_place()[1])
    return min(int(asked), share) if asked else share


def _is_in_a_shell() -> bool:
    """That of `srun --pty`. Steps that are started from it inherit its variable, but have no terminal."""
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True
