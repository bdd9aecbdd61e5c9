"""What `srun` tells a task in its environment."""

import os
import re

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # From here on: the batch script, salloc's shell, and their like.


def is_task() -> bool:
    """Whether this process is a task of a step that `srun` started.

    A batch script and an interactive shell also have a rank and a size, but no peers.
    """
    step = os.environ.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP and not _is_in_interactive_shell()


def step_name() -> str:
    """A name for this step that no other step has, not even one of the same job when it is requeued."""
    parts = ("CLUSTER_NAME", "JOB_ID", "RESTART_COUNT", "STEP_ID")
    return "/".join(os.environ.get(f"SLURM_{part}", "") for part in parts)


def first_node() -> str:
    """The step's first node. Slurm compresses the list, as in `rack[1-2]-node[08-11,15],login`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", os.environ["SLURM_STEP_NODELIST"]).split(",")[0]


def spans_nodes() -> bool:
    """Whether the step has more than one node."""
    return os.environ["SLURM_STEP_NUM_NODES"] != "1"


def leads_first_node() -> bool:
    """Whether this is the first task on the step's first node.

    That is usually task 0, but a heterogeneous job or a host file may put task 0 on any node.
    """
    return local_rank() == 0 and (not spans_nodes() or os.environ["SLURMD_NODENAME"] == first_node())


def local_rank() -> int:
    """This task's number on its node."""
    return int(os.environ["SLURM_LOCALID"])


def local_size() -> int:
    """How many of the step's tasks are on this node."""
    return len(os.environ["SLURM_GTIDS"].split(","))


def task_cpus() -> int:
    """This task's part of the step's CPUs. Its affinity tells that only where Slurm binds tasks."""
    even_part = max(1, int(os.environ["SLURM_CPUS_ON_NODE"]) // local_size())
    requested = os.environ.get("SLURM_CPUS_PER_TASK")
    return min(int(requested), even_part) if requested else even_part


def _is_in_interactive_shell() -> bool:
    """Whether the shell of `srun --pty` started this process.

    Steps that are started from that shell inherit its variable, but have no terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True
