"""What `import torch` does for Paceline, in new interpreters: nothing, until a program names the backend."""

import json
import os
import subprocess
import sys

import pytest
from support.scripts import slurm_step

GLOO_PROGRAM = """
import json, sys
import torch
import torch.distributed as dist
from torch.distributed.rendezvous import _rendezvous_handlers

facts = {"numpy.random is loaded": "numpy.random" in sys.modules}
try:
    dist.init_process_group("gloo")
except ValueError as error:
    facts["without RANK"] = str(error)
for backend in ("gloo", "cpu:gloo", None):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    facts[f"the default backend of {backend}"] = dist.group.WORLD.name()
    dist.destroy_process_group()
facts["handlers"] = {name: f"{fn.__module__}.{fn.__name__}" for name, fn in _rendezvous_handlers.items()}
facts["plug-ins"] = list(dist.Backend._plugins)
facts["backends of devices"] = dist.Backend.default_device_backend_map
print(json.dumps([facts, "paceline" in dist.Backend.backend_list]))
"""
PACELINE_PROGRAM = """
import torch
torch.distributed.init_process_group({backend!r})
torch.distributed.all_reduce(total := torch.ones(1))
print(total.item(), torch.rand(1).item())
"""


def run_together(program, environments):
    """The output of the program in each environment."""
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", program],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | variables,
            stdout=subprocess.PIPE,
            text=True,
        )
        for variables in environments
    ]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes)
    return outputs


@pytest.mark.slow
def test_a_gloo_program_under_slurm_sees_an_untouched_torch():
    (task,) = slurm_step(1)
    outputs = run_together(GLOO_PROGRAM, [task, task | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}])
    (installed, is_listed), (untouched, is_listed_anyway) = map(json.loads, outputs)
    assert is_listed and not is_listed_anyway
    assert installed == untouched and "RANK expected" in installed["without RANK"]


@pytest.mark.parametrize("backend", ["paceline", pytest.param("PACELINE", marks=pytest.mark.slow)])
def test_naming_the_backend_is_enough_to_join_a_slurm_step_with_a_common_seed(backend):
    first, second = run_together(PACELINE_PROGRAM.format(backend=backend), slurm_step(2))
    assert first == second and first.startswith("2.0 ")


@pytest.mark.slow
def test_the_backend_is_registered_by_its_name_for_a_device():
    program = """
import torch.distributed as dist
assert dist.is_backend_available("paceline")
dist.init_process_group("cpu:paceline", store=dist.HashStore(), rank=0, world_size=1)
print(dist.group.WORLD.name(), vars(dist.Backend)["PACELINE"])
"""
    assert run_together(program, [{}]) == ["paceline paceline\n"]


@pytest.mark.slow
def test_what_registration_imports_under_slurm_does_not_itself_import_torch():
    """Or a program that reaches torch through one of those modules would meet it half imported."""
    programs = [
        "import sys, paceline.register, paceline.cluster.seeding; print('torch' in sys.modules)",
        "import paceline.util.generators; print('imported')",
    ]
    assert [run_together(program, slurm_step(1)) for program in programs] == [["False\n"], ["imported\n"]]
