"""docs/reference.md has exactly the code's public names, signatures, commands and variables."""

import ast
import inspect
import re

import click
import pytest
from support.manual import PAGES, ROOT, resolve, split_command

import paceline
from paceline.checkpoint.streamed import Streamed, Wary
from paceline.cli import main

ENTRIES = PAGES["reference.md"].entries()
COMMANDS = [entry for entry in ENTRIES if entry.startswith("paceline ")]
VARIABLES = [entry for entry in ENTRIES if entry.isupper() and entry != "CLOSED"]
BENCH_OPTIONS = [entry for entry in ENTRIES if entry.startswith("--")]
NAMES = {e.partition("(")[0]: e for e in ENTRIES if e not in (*COMMANDS, *VARIABLES, *BENCH_OPTIONS)}
# Classes that users are handed, and do not make.
HOMES = {
    "KVStore": "kvstore",
    "Master": "program.transpiler",
    "Service": "csp.services.server",
    "Work": "work",
    "Worker": "program.transpiler",
}
# Without an underscore, but for PyTorch or the rest of Paceline to call.
INTERNAL = {"between", "extra_repr", "named_weights", "state_is_per_rank", "train"}.union(
    vars(Streamed), vars(Wary)
)
UNCALLED = ("Program", "kvstore.KVStore", "ray.PacelineConfig")


def find(name):
    return resolve(".".join(filter(None, ["paceline", HOMES.get(name.split(".")[0]), name])))


def test_it_has_every_public_name_and_no_other():
    modules = {name for name in paceline.__all__ if inspect.ismodule(find(name))}
    assert {name for name in NAMES if "." not in name} == set(paceline.__all__) - modules
    for module in modules:
        listed = {name.removeprefix(f"{module}.") for name in NAMES if name.startswith(f"{module}.")}
        assert listed == set(find(module).__all__)


@pytest.mark.parametrize("owner", [n for n in (*paceline.__all__, "KVStore") if inspect.isclass(find(n))])
def test_it_has_every_public_method(owner):
    bases = [base for base in find(owner).__mro__ if base.__module__.startswith("paceline.")]
    public = {name for base in bases for name in vars(base) if not name.startswith("_")} - INTERNAL
    owners = (owner, "Embedding") if owner == "EmbeddingBag" else (owner,)
    assert {name for name in public if not any(f"{each}.{name}" in NAMES for each in owners)} == set()


def test_signatures_are_the_codes():
    for name in (name for name in NAMES if not name.startswith("ray.")):
        check_signature(name)


@pytest.mark.cluster
def test_rays_names_and_signatures_are_the_codes():
    pytest.importorskip("ray")
    assert {name for name in NAMES if name.startswith("ray.")} == {f"ray.{n}" for n in paceline.ray.__all__}
    check_signature("ray.launch")


def check_signature(name):
    thing = find(name)
    if NAMES[name] == name:
        is_error = inspect.isclass(thing) and issubclass(thing, Exception)
        assert not callable(thing) or is_error or name in UNCALLED, f"{name} lacks its signature"
        return
    parameters = inspect.signature(thing).parameters.values()
    shown = (each for each in parameters if each.name != "self" and not each.name.startswith("_"))
    signature = inspect.Signature([each.replace(annotation=each.empty) for each in shown])
    written = ast.parse(f"def f{NAMES[name].removeprefix(name)}: ...").body[0].args
    assert f"{name}({ast.unparse(written)})" == f"{name}{signature}"


def leaves(command):
    if not isinstance(command, click.Group):
        return {command}
    return set().union(*map(leaves, command.commands.values()))


def test_it_has_every_command_with_every_option():
    listed = dict(split_command(re.sub(r"[][]", "", entry).split()[1:]) for entry in COMMANDS)
    assert listed.keys() == leaves(main)
    for command, words in listed.items():
        if command in main.commands["bench"].commands.values():
            words += " ".join(BENCH_OPTIONS).split()
        options = (each for each in command.params if isinstance(each, click.Option))
        assert [each.opts for each in options if not set(each.opts) & set(words)] == [], command.name


def test_it_has_every_variable_and_no_other():
    files = set(ROOT.glob("src/paceline/**/*.py")) - set(ROOT.glob("src/paceline/bench/**/*.py"))
    quoted = {name for file in files for name in re.findall(r'"([A-Z_\d]+)"', file.read_text())}
    assert {name for name in quoted if name.startswith("PACELINE_")} <= set(VARIABLES) <= quoted
