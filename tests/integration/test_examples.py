"""The scripts in examples/. The DDP example runs with the other multi-process tests."""

import math
import re
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest

from tar_ext.datasets import load_benchmark

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Runs a script in this process with downloads disabled, and returns its standard output."""
    monkeypatch.setattr("tar_ext.datasets.load_benchmark", partial(load_benchmark, download=False))

    def run(file_name, *arguments):
        monkeypatch.setattr(sys, "argv", [file_name, *arguments])
        try:
            runpy.run_path(str(EXAMPLES_DIRECTORY / file_name), run_name="__main__")
        except FileNotFoundError as error:
            if "Raw files are missing" not in str(error):
                raise
            pytest.skip("TAR_EXT_DATA lacks these files")
        return capsys.readouterr().out

    return run


def find_values(label, output):
    return [float(value) for value in re.findall(rf"{label} ([\d.]+)", output)]


def test_pyg_gcn_example_learns_twitch(run_example):
    output = run_example("pyg_gcn.py", "--dataset=twitch", "--epochs=10")
    assert find_values("roc_auc: id_test", output)[-1] > 0.6


def test_pyg_gcn_example_reduces_loss_on_arxiv(run_example):
    output = run_example("pyg_gcn.py", "--dataset=arxiv", "--epochs=3")
    first_loss, _, last_loss = find_values("loss", output)
    uniform_prediction_loss = math.log(40)
    assert last_loss < min(first_loss, uniform_prediction_loss) - 0.2
    assert len(find_values("accuracy: id_test", output)) == 1


def test_stable_learning_example_learns(run_example):
    stable_accuracy, stable_tar_accuracy = find_values(
        "accuracy", run_example("stable_learning.py")
    )
    assert stable_accuracy > 0.6
    assert stable_tar_accuracy > 0.6
