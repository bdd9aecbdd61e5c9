"""Saved programs: what comes back, and what is refused."""

import json
import random
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch
from click.testing import CliRunner
from support.programs import Assorted, Function, assorted_inputs, captured
from torch import nn
from torch.testing import assert_close

from paceline import PacelineError, Program
from paceline.cli import main
from paceline.program.ir import operators
from paceline.program.serialization import files

FIXTURE = Path(__file__).parents[1] / "format-1.safetensors"


def test_the_first_format_still_opens_and_can_be_saved_again(tmp_path):
    Program.load(FIXTURE).save(tmp_path / "again")
    for path in (FIXTURE, tmp_path / "again"):
        program, module = Program.load(path), Assorted()
        module.load_state_dict(program.state_dict())
        assert module.norm.bias.tolist() == [1, 2, 3, 4] and program.training
        assert program.tied.weight is program.first.weight and not program.first.bias.requires_grad
        for sign in (1, -1):
            assert_close(program(*assorted_inputs(5, sign)), module(*assorted_inputs(5, sign)))
    assert [path.name for path in tmp_path.iterdir()] == ["again"]


def test_saving_writes_the_bytes_of_the_first_format(tmp_path):
    Program.load(FIXTURE).save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == FIXTURE.read_bytes()


def rewritten(path, change, **metadata):
    """The fixture with other JSON and the right checksum, written by the safetensors library."""
    with safetensors.safe_open(FIXTURE, "pt") as file:
        old, tensors = file.metadata(), safetensors.torch.load_file(FIXTURE)
    change(contents := json.loads(old["program"]))
    text = json.dumps(contents, sort_keys=True)
    new = old | {"program": text, "xxh3_64": files._checksum(text, tensors)} | metadata
    safetensors.torch.save_file(tensors, path, new)
    return path


def with_step(op, *args, **fields):
    step = {"name": "new", "op": op, "args": args, **fields}
    return lambda contents: contents["description"]["block"]["steps"].append(step)


X = {"value": "x"}
NESTED = json.loads("[" * 40 + "]" * 40)
MALFORMED = [
    (with_step("aten.from_file.default", "victim", True, 4), "'aten.from_file.default' is not among"),
    (with_step("aten.save.default", X, "victim"), "not among the allowed"),
    (with_step("aten._print.default", "text"), "not among the allowed"),
    (with_step("aten.add.str", "a", "b"), "not among the allowed"),
    (with_step("aten.add.__class__", X), "not among the allowed"),
    (with_step("python.eval", "1"), "not among the allowed"),
    (with_step("load_library", "victim"), "not among the allowed"),
    (with_step("aten.sin.default", X, X), "do not fit"),
    (with_step("aten.sin.default", X, kwargs={"out": X}), "do not fit"),
    (with_step("cond", X, kwargs={"predicate": True}), "do not fit"),
    (with_step("aten.sin.default", {"value": "new"}), "before any step gives it"),
    (with_step("aten.sin.default", X, name="x"), "twice"),
    (with_step("aten.sin.default", {"path": "victim"}), "unknown constant"),
    (with_step("aten.sin.default", {"torch": "torch.load"}), "unknown constant"),
    (with_step("aten.sin.default", NESTED), "nested"),
    (with_step("aten.sin.default", X, forms=[["float32", [["Pow", 9, 9]]]]), "cannot be worked out"),
    (lambda contents: contents["description"]["conditions"].append("unheard of"), "cannot be worked out"),
    (lambda contents: contents["weights"].pop("calls"), "lacks the weight 'calls'"),
    (lambda contents: contents["weights"].update(calls=contents["weights"]["offset"]), r"float32\[4\], not"),
    (lambda contents: contents["weights"].update(calls=["buffer", {"path": "victim"}]), "unknown field"),
    (lambda contents: contents["description"]["arguments"].clear(), "not its inputs"),
]


@pytest.mark.parametrize(("change", "message"), MALFORMED)
def test_a_malformed_program_is_refused(tmp_path, change, message):
    with pytest.raises(PacelineError, match=f"is refused: .*{message}"):
        Program.load(rewritten(tmp_path / "program", change))


def test_names_stay_text(tmp_path):
    text = "x; raise SystemExit\n'\"{}"
    path = rewritten(tmp_path / "program", with_step("aten.gelu.default", X, name=text))
    x, extras = assorted_inputs(2)
    assert_close(Program.load(path)(x, extras, fetch=[text]), {text: nn.functional.gelu(x)})


def test_any_damage_is_refused(tmp_path):
    whole, path, generator = FIXTURE.read_bytes(), tmp_path / "program", random.Random(0)
    places = [*range(12), *generator.sample(range(len(whole)), 150), len(whole) - 1]
    flipped = [
        whole[:at] + bytes([whole[at] ^ 1 << generator.randrange(8)]) + whole[at + 1 :] for at in places
    ]
    for content in [*flipped, *(whole[:at] for at in places), whole + b"\n"]:
        path.write_bytes(content)
        with pytest.raises(PacelineError, match=str(path)):
            Program.load(path)


def test_other_files_are_told_apart(tmp_path):
    with pytest.raises(PacelineError, match=r"version '2'.*Upgrade"):
        Program.load(rewritten(tmp_path / "newer", id, version="2"))
    torch.save({}, tmp_path / "pickled")
    safetensors.torch.save_file({"weight": torch.zeros(1)}, tmp_path / "weights")
    for name in ("pickled", "weights"):
        result = CliRunner().invoke(main, ["serve", str(tmp_path / name)])
        assert result.exit_code == 1 and f"{name} is not a Paceline program" in result.output
    with pytest.raises(FileNotFoundError, match="absent"):
        Program.load(FIXTURE).save(tmp_path / "absent" / "program")


def test_what_a_file_cannot_hold_runs_but_is_not_saved(tmp_path):
    program = captured(torch.special.bessel_j0, torch.zeros(2))
    assert program(torch.zeros(3)).tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match=r"may not hold aten\.special_bessel_j0"):
        program.save(tmp_path / "program")
    whole = torch.zeros(4)
    module = Function(lambda self, x: x + self.half_.add_(1).sum() + self.whole, whole=whole, half_=whole[:2])
    with pytest.raises(ValueError, match="overlap"):
        Program.capture(module, torch.zeros(2, 4)).save(tmp_path / "program")
    assert not list(tmp_path.iterdir())


def test_every_allowed_name_is_an_operator_of_this_pytorch():
    names = {name.partition(".")[0] for name in operators._STORABLE}
    assert [name for name in names if not hasattr(torch.ops.aten, name)] == []
