"""The manual's snippets run, and its links, names, paths and commands exist."""

import ast
import builtins
import inspect
import os
import re
import shlex
import tomllib
from xml.etree import ElementTree

import click
import pytest
import torch
from support.manual import ENGINES, PAGES, ROOT, is_under, resolve, split_command
from support.scripts import in_job
from support.servers import named_servers

import paceline

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
# What fragments take for granted.
SET_UP = """
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import paceline

x, y = torch.randn(20, 8), torch.randint(3, (20,))
loader, epochs = DataLoader(TensorDataset(x, y), 8, shuffle=True), 2
model = torch.nn.Linear(8, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
"""
BEFORE = {
    "README.md": "untrained = F.cross_entropy(model(x), y)",
    "checkpoints.md": "executor = paceline.ParallelExecutor(model, optimizer)\n"
    "store = paceline.kvstore.create()",
}
# That fragments did what their page says.
AFTER = {
    "README.md": "assert F.cross_entropy(model(x), y) < untrained",
    "checkpoints.md": "assert epoch == epochs and paceline.load('run', model=model, store=store) == {}",
    "hosts.md": "assert done == 0",
    "kernels.md": "assert model.bias.grad.tolist() == [20] * 3",
    "programs.md": "assert printed == f'{program}\\n'",
    "server.md": "sign_sgd('w', torch.tensor([-3.0]), w := torch.ones(1), lr=0.5); assert w == 1.5",
    "tables.md": "assert users(torch.tensor([7])).shape == (1, 16) and len(users) == 0",
}
# These start processes of their own. The other pages run on two workers.
PLAIN_PYTHON = ("channels.md", "jobs.md", "server.md")
# These need a GPU or an engine. Each has the names that it takes for granted.
NOT_RUN = {
    "gpus.md": {"F", "Net", "loader", "paceline", "torch"},
    "clusters.md": {"paceline", "ray", "train"},
    "frameworks.md": set(),
}

each_page = pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)


def run_snippets(path, snippets, folder, given):
    """A snippet that starts with an import is a whole program. Any other goes on from those before it."""
    os.chdir(folder)
    granted, spaces = dict(given), [{}]
    exec(SET_UP + BEFORE.get(path.name, ""), granted)
    for text, line in snippets:
        spaces.append({"__name__": "__main__"} if text.startswith("import ") else granted | spaces[-1])
        exec(compile("\n" * line + text, path, "exec"), spaces[-1])
    exec(AFTER.get(path.name, ""), given | spaces[-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [n for n, page in PAGES.items() if page.blocks("python") and n not in NOT_RUN]
)
def test_snippets_run(name, tmp_path):
    page, workers = PAGES[name], None if name in PLAIN_PYTHON else 2
    printed = "".join(text for text, _ in page.blocks("text"))
    with named_servers(1 if name == "tables.md" else 0) as named:
        given = {"addresses": [named["PACELINE_SERVERS"]], "printed": printed}
        in_job(run_snippets, page.path, page.blocks("python"), tmp_path, given, workers=workers)


@pytest.mark.parametrize("name", NOT_RUN)
def test_snippets_that_cannot_run_here_use_real_names(name):
    check_names(name, absent=ENGINES)


@pytest.mark.cluster
@pytest.mark.parametrize("name", ["clusters.md", "frameworks.md"])
def test_snippets_use_the_engines_real_names(name):
    for engine in ENGINES:
        pytest.importorskip(engine)
    check_names(name, absent=())


def check_names(name, absent):
    """Every variable is defined, every imported name exists, and every call of one fits its signature."""
    source = "".join(text for text, _ in PAGES[name].blocks("python"))
    nodes = list(ast.walk(ast.parse(source)))
    homes = {"paceline": "paceline", "ray": "ray", "torch": "torch", "F": "torch.nn.functional"}
    defined = {*NOT_RUN[name], *dir(builtins)}
    for node in nodes:
        match node:
            case ast.Import(aliases) | ast.ImportFrom(_, aliases):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                homes |= {alias.asname or alias.name: prefix + alias.name for alias in aliases}
                defined |= {alias.asname or alias.name for alias in aliases}
            case ast.Name(new, ast.Store()) | ast.arg(new) | ast.ClassDef(new):
                defined.add(new)
    assert {node.id for node in nodes if isinstance(node, ast.Name)} <= defined

    def known(node):
        first, dot, rest = ast.unparse(node).partition(".")
        if (
            first in homes
            and re.fullmatch(r"[\w.]*", rest)
            and not is_under(homes[first] + dot + rest, absent)
        ):
            return resolve(homes[first] + dot + rest)
        return None

    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Name):
            known(node)
        if isinstance(node, ast.Call) and (callee := known(node.func)) and not inspect.isbuiltin(callee):
            inspect.signature(callee).bind(*node.args, **{each.arg: each for each in node.keywords})
    if name == "gpus.md":  # There every other attribute is of one of these.
        classes = paceline.ParallelExecutor, paceline.Program, torch.Tensor
        for node in nodes:
            if isinstance(node, ast.Attribute) and not known(node):
                assert any(hasattr(each, node.attr) for each in classes), node.attr


@each_page
def test_links_and_anchors_lead_somewhere(page):
    for link in (link for link in page.links() if not link.startswith("https://")):
        file, _, anchor = link.partition("#")
        target = page.path.parent / file if file else page.path
        assert target.exists(), link
        assert not anchor or anchor in PAGES[target.name].anchors(), link


def test_the_readme_leads_to_every_page():
    linked = {link.removeprefix("docs/").partition("#")[0] for link in PAGES["README.md"].links()}
    assert PAGES.keys() - linked == {"README.md"}


@each_page
def test_names_and_paths_in_the_text_exist(page):
    for span in page.spans():
        if (name := re.match(r"(paceline(\.\w+)+)(\(|$)", span)) and not is_under(name[1], ENGINES):
            resolve(name[1])
        if re.fullmatch(r"([\w-]+/)+([\w-]+\.(py|safetensors)|[\w-]+-\d)?", span):
            assert any((ROOT / base / span).exists() for base in (".", "src", "src/paceline", "tests")), span


@each_page
def test_commands_parse(page):
    blocks = [text.replace("\\\n", " ") for text, _ in page.blocks("")]
    for line in [*page.spans(), *"".join(blocks).splitlines()]:
        if command := re.search(r"(?:^|\s)paceline ([^|]*)", line):
            check_paceline(shlex.split(re.sub(r"[][]", "", command[1]), comments=True))
        if example := re.search(r"(examples/\w+\.py)(.*)", line):
            script = (ROOT / example[1]).read_text()
            for option in re.findall(r" (--?[a-z][\w-]*)", example[2]):
                assert f'"{option}"' in script, line
        if target := re.match(r"make ([\w-]+)", line):
            assert f"\n{target[1]}:" in (ROOT / "Makefile").read_text(), line
        for extra in re.findall(r'install "\.\[(\w+)]"', line):
            assert extra in PROJECT["project"]["optional-dependencies"], line


def check_paceline(words):
    """By click's own parser and types. A word in capitals stands for a value, and files need not exist."""
    command, words = split_command(words)
    context = command.make_context("paceline", [], resilient_parsing=True)
    context.resilient_parsing = False
    values, left, _ = command.make_parser(context).parse_args(list(words))
    assert not left, words
    for parameter in (each for each in command.params if not isinstance(each.type, click.Path | click.File)):
        given = values.get(parameter.name)
        for value in given if isinstance(given, list | tuple) else [given]:
            if isinstance(value, str) and not value.isupper():
                converted = parameter.type.convert(value, parameter, context)
                if parameter.callback:
                    parameter.callback(context, parameter, converted)


@pytest.mark.parametrize(
    "line",
    ["walk", "run --worker 2 x.py", "run -n none x.py", "run --nnodes 0 x.py", "doctor x", "bench train x"],
)
def test_a_wrong_command_is_noticed(line):
    with pytest.raises((KeyError, AssertionError, click.UsageError)):
        check_paceline(line.split())


def test_the_picture_and_its_table_have_the_layers_that_lint_enforces():
    contract = PROJECT["tool"]["importlinter"]["contracts"][0]
    layers = [re.findall(r"\w+", layer) for layer in contract["layers"]]
    drawn = ElementTree.parse(ROOT / "docs/architecture.svg").findall(".//{*}g[@class='layer']")
    assert [[text.text for text in row.findall("{*}text")] for row in drawn] == layers
    listed = {entry.removesuffix("/").removesuffix(".py") for entry in PAGES["architecture.md"].entries()}
    assert listed >= {name for layer in layers for name in layer}
