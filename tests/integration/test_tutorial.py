"""Runs the commands of docs/tutorial.md. Run this file as a script to rewrite their output."""

import contextlib
import io
import re
import runpy
import shlex
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from tar_ext.cli import app

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs" / "tutorial.md"
# A command, and its output up to the next command or the end of the block.
COMMAND_PATTERN = re.compile(r"(?ms)^\$ ([^\n]*)\n(.*?)(?=^\$ |^```)")
UPDATE_HINT = "if the change is intended, run: python tests/integration/test_tutorial.py"


def run_command(command):
    """Runs a command of the page in this process, and returns its standard output."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        match shlex.split(command):
            case ["tar-ext", *arguments]:
                app(arguments, standalone_mode=False)
            case ["python", script]:
                runpy.run_path(str(ROOT / script), run_name="__main__")
            case ["head", "-n", count, path]:
                print(*Path(path).read_text().splitlines()[: int(count)], sep="\n")
            case _:
                raise ValueError(f"unsupported command: {command}")
    return output.getvalue()


def mask_values(text):
    """Masks numbers, quoted names and predicted classes, which depend on the rounding."""
    return re.sub(r"'[^']*'|(?<=,)\"\w+\"(?=,\d)|[+-]?\d[\d,.]*", "#", text)


def get_structure(output):
    """Returns the sentences, and each table's header and row labels, without numbers and names."""
    structure = []
    for paragraph in output.strip().split("\n\n"):
        lines = mask_values(paragraph).splitlines()
        if paragraph.startswith("|"):
            header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
            structure.append((header, sorted(row[0] for row in rows)))
        else:
            structure.append(lines)
    return structure


def test_tutorial_shows_structure_of_actual_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    steps = COMMAND_PATTERN.findall(PAGE.read_text(encoding="utf-8"))
    subcommands = [command.split()[1] for command, _ in steps if command.startswith("tar-ext")]
    assert subcommands == ["diagnose", "compare", "train", "predict"]
    for command, shown_output in steps:
        actual_output = run_command(command)
        assert get_structure(shown_output) == get_structure(actual_output), UPDATE_HINT

    # The customers who joined after training are predicted far better than by the largest class.
    example = runpy.run_path(str(ROOT / "examples/customer_tables.py"))
    customers, _ = example["generate_tables"](np.random.default_rng(0))
    predictions = pl.read_csv("predictions.csv")
    later = customers.tail(example["NUM_LATER_CUSTOMERS"]).join(predictions, on="id")
    later = later.filter(later["plan"] != "")
    assert len(later) > 100
    assert (later["plan"] == later["prediction"]).mean() > 0.7
    assert {"evaluation.png", "graph.png"} <= {path.name for path in Path("run").iterdir()}


def update_page():
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        text = COMMAND_PATTERN.sub(
            lambda match: f"$ {match[1]}\n{run_command(match[1])}", PAGE.read_text(encoding="utf-8")
        )
    PAGE.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    update_page()
