"""`paceline bench plot`, and the options that all benchmarks share."""

import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from paceline.cli import main

STORED = Path(__file__).parent / "figures-1.json"


def bench(*arguments):
    return CliRunner().invoke(main, ["bench", *map(str, arguments)], catch_exceptions=False)


def figures(*leads, **fields):
    rows = [{"comparisons": [{"case": case, "peer": "theirs", "speed": speed}]} for case, speed in leads]
    return json.dumps({"version": 1, "benchmark": "ours", "rows": rows} | fields)


def texts(path):
    return [each.text for each in ElementTree.parse(path).findall(".//{*}text")]


def test_picked_cases_of_several_files_give_the_same_bytes_each_time(tmp_path):
    (tmp_path / "a.json").write_text(figures(("left out", 2), (r"$\x$ <b>&", 0.25)))
    for name in ("a.svg", "b.svg", "c.PNG"):
        picks = "--case", "CHECKPOINT: load*torch", "--case", "<b>"
        assert bench("plot", STORED, tmp_path / "a.json", *picks, "-o", tmp_path / name).exit_code == 0
    shown = texts(tmp_path / "a.svg")
    assert [text for text in shown if " over t" in text] == [
        "load, 16 tensors of 62,500 bytes over torch",
        r"$\x$ <b>& over theirs",
    ]
    assert {"checkpoint", "ours", "1x", "0.25x"} <= set(shown)
    assert (tmp_path / "a.svg").read_bytes() == (tmp_path / "b.svg").read_bytes()
    assert (tmp_path / "c.PNG").read_bytes().startswith(b"\x89PNG")


def test_bars_start_at_1x_on_a_logarithmic_axis(tmp_path):
    (tmp_path / "a.json").write_text(figures(("a", 3), ("b", 9), ("c", 1 / 3)))
    bench("plot", tmp_path / "a.json", "-o", tmp_path / "a.svg")
    paths = ElementTree.parse(tmp_path / "a.svg").findall(".//{*}path")
    bars = [re.findall(r"[\d.]+", each.get("d")) for each in paths if "fill: #" in each.get("style", "")]
    a, b, c = (float(bar[2]) - float(bar[0]) for bar in bars)
    assert len({bar[0] for bar in bars}) == 1 and (b / a, c / a) == pytest.approx((2, -1))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Cannot plot"),
        ("[]", "Expected `object`"),
        pytest.param("[" * 100_000, "recursion", id="deep"),
        ('{"version": 1, "rows": []}', "`benchmark`"),
        (figures(version=2), "has version 2"),
        (figures(), "nothing to plot"),
        (figures(("a", 0)), "$.rows[0].comparisons[0].speed"),
        (figures(("a", float("nan"))), "speed"),
        (figures(("a", "2")), "speed"),
        (figures(("a\0", 2)), "cannot be drawn"),
        (figures(("\ud800", 2)), "cannot be drawn"),
        pytest.param(figures(*[("a", 2)] * 501), "holds 500 bars", id="many"),
    ],
)
def test_a_bad_file_is_refused(text, message, tmp_path):
    (tmp_path / "a.json").write_text(text)
    result = bench("plot", tmp_path / "a.json", "-o", tmp_path / "a.svg")
    assert result.exit_code == 1 and message in result.output and not (tmp_path / "a.svg").exists()


def test_a_pattern_that_matches_nothing_shows_the_cases(tmp_path):
    result = bench("plot", STORED, "--case", "save", "--case", "laod", "-o", tmp_path / "a.svg")
    assert result.exit_code == 1 and "'laod'" in result.output and "checkpoint: load, 16" in result.output


@pytest.mark.parametrize("name", sorted(main.commands["bench"].commands.keys() - {"plot"}))
def test_a_bad_output_is_refused_before_measuring_and_changes_nothing(name, tmp_path, monkeypatch):
    monkeypatch.setattr(main.commands["bench"].commands[name], "callback", None)
    (kept := tmp_path / "kept.json").write_text("kept")

    def refusal(*options):
        result = bench(name, *options)
        assert result.exit_code and kept.read_text() == "kept"
        return result.output

    assert "must end in .svg or .png" in refusal("--json", kept, "--plot", tmp_path / "a.pdf")
    assert "No such file" in refusal("--plot", tmp_path / "absent/a.svg")
    assert "Not a directory" in refusal("--json", kept / "a.json")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in refusal("--json", kept, "--plot", tmp_path / "a.svg")
    assert list(tmp_path.iterdir()) == [kept]
