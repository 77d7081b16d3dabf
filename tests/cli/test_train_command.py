import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

from tar_ext import datasets

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_1"
PNG_SIGNATURE = b"\x89PNG"


def test_train_prints_table_and_saves_plots(run_cli, tmp_path):
    arguments = "train --dataset cbas --shift concept --method tar --seeds 2 --epochs 3 --hidden 8"
    assert "test, shifted" in run_cli(f"{arguments} --option steps=3 --plot")

    (directory,) = (tmp_path / "runs").iterdir()
    for name in ("curves", "weights", "graph"):
        assert (directory / f"{name}.png").read_bytes().startswith(PNG_SIGNATURE)
    assert json.loads((directory / "run.json").read_text())["settings"]["method"]["steps"] == 3

    run_cli(f"{arguments} --option steps=3 --lr 0.1")
    assert len(list((tmp_path / "runs").iterdir())) == 2


@pytest.mark.filterwarnings("ignore:.*started by an earlier version")
@pytest.mark.parametrize("passes_directory", [False, True])
@pytest.mark.parametrize(
    ("fixture", "name", "arguments"),
    [
        (
            "node_tar_finished",
            "nodes-covariate-tar-gcn",
            "--edges edges.csv --nodes nodes.csv --domain-column year",
        ),
        (
            "recommender_stable_finished",
            "interactions-group-stable-stable",
            "--interactions interactions.csv --method stable --top-k 3 --lr 0.01",
        ),
    ],
)
def test_train_resumes_format_1_run_with_original_command(
    run_cli, tmp_path, fixture, name, arguments, passes_directory
):
    for path in FIXTURES.glob("*.csv"):
        shutil.copy(path, tmp_path)
    directory = shutil.copytree(FIXTURES / fixture, Path("runs", f"{name}-0123abcd"))
    (expected,) = json.loads((directory / "results.json").read_text())["seeds"]
    if passes_directory:
        arguments += f" --out {directory}"

    report = json.loads(run_cli(f"train {arguments} --epochs 4 --hidden 4 --layers 2 --json"))

    assert list(Path("runs").iterdir()) == [directory]
    assert report["seeds"][0]["history"] == expected["history"]


def test_train_with_option_of_other_method_names_that_method(run_cli):
    error = run_cli("train --dataset cbas --option feature_swap=0.4", expect_failure=True)
    assert "for method diffusion" in error
    assert "applies to --method tar" in error


def test_train_on_interactions_writes_original_ids(run_cli, tmp_path):
    rows = [
        f"0{user};=item {(user % 2) * 20 + (user + offset) % 20}"
        for user in range(40)
        for offset in range(9 + user % 4)
    ]
    (tmp_path / "log.csv").write_text("\n".join(["Customer;Product", *rows]))
    arguments = "train --interactions log.csv --epochs 30 --hidden 8 --top-k 5 --out run"

    assert "NDCG@5" in run_cli(f"{arguments} --method stable --plot")

    assert (tmp_path / "run/environments.png").read_bytes().startswith(PNG_SIGNATURE)
    table = datasets.read_table(tmp_path / "run/seed-0/recommendations.csv").frame
    assert set(table["user"]) == {f"0{user}" for user in range(40)}
    assert all(item.startswith("=item") for item in table["item"])
    assert {f"{user};{item}" for user, item in table["user", "item"].rows()}.isdisjoint(rows)
    assert "choose erm or stable" in run_cli(f"{arguments} --method tar", expect_failure=True)
    assert "--heads does not apply" in run_cli(f"{arguments} --heads 2", expect_failure=True)
    error = run_cli(f"{arguments} --sampler walks", expect_failure=True)
    assert "--sampler does not apply" in error


def test_train_on_tables_writes_original_ids(run_cli, tmp_path):
    ids = ["007", "NA", "=1+1", "1234567890123456789", *(f"n{index}" for index in range(96))]
    labels = ["$a^$" if index % 2 else "ham" for index in range(100)]
    labels[5] = None
    node_rows = [
        f"{node_id};{labels[index] or ''};{2000 + index // 10};{index % 2},5"
        for index, node_id in enumerate(ids)
    ]
    edge_rows = [f"{source},{target}" for source, target in zip(ids[:-2], ids[2:], strict=True)]
    (tmp_path / "nodes.csv").write_text("\n".join(["Id;Label;Year;Size", *node_rows]))
    (tmp_path / "edges.csv").write_text("\n".join(["from,to", *edge_rows]))
    arguments = "train --edges edges.csv --nodes nodes.csv --domain-column year --epochs 30"

    output = run_cli(f"{arguments} --hidden 8 --metric roc_auc --out run --plot --json")

    summary = json.loads(output)["summary"]
    assert summary["scores"]["test"]["mean"] > 0.8
    assert list(summary["test_environments"]) == ["2008", "2009"]
    assert '"=1+1"' not in (tmp_path / "run/seed-0/nodes.csv").read_text()
    table = datasets.read_table(tmp_path / "run/seed-0/nodes.csv").frame
    assert table["id"].to_list() == ids
    assert table["label"].to_list() == labels
    assert sum(float(weight) for weight in table["weight"]) == pytest.approx(1)
    assert "--label-column" in run_cli(f"{arguments} --label-column absent", expect_failure=True)


# Checkpoints every epoch, and blocks in the sixth, so that the signal arrives during training.
BLOCKING_SCRIPT = """
import pathlib, signal, time
from tar_ext.cli import main
from tar_ext.experiments import runs, trainer

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
runs.CHECKPOINT_SECONDS = 0
train_epoch = trainer.Trainer.train_epoch

def train_epoch_or_block(self, epoch):
    if epoch == 6:
        pathlib.Path("blocked").touch()
        time.sleep(60)
    return train_epoch(self, epoch)

trainer.Trainer.train_epoch = train_epoch_or_block
main()
"""


@pytest.mark.skipif(os.name != "posix", reason="requires POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGINT"])
def test_killed_train_resumes_to_same_result(run_cli, run_python, tmp_path, signal_name):
    arguments = "train --dataset cbas --hidden 16 --epochs 12 --device cpu --json --out"
    process = run_python(
        "-c", BLOCKING_SCRIPT, *arguments.split(), "killed", cwd=tmp_path, wait=False
    )
    while not (tmp_path / "blocked").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    process.send_signal(getattr(signal, signal_name))
    _, stderr = process.communicate()
    assert process.returncode != 0
    assert "Traceback" not in stderr
    assert not (tmp_path / "killed/results.json").exists()
    checkpoint = torch.load(tmp_path / "killed/seed-0/progress.pt", weights_only=True)

    (actual,) = json.loads(run_cli(f"{arguments} killed"))["seeds"]
    (expected,) = json.loads(run_cli(f"{arguments} uninterrupted"))["seeds"]

    # The stored durations prove that the first five epochs were not trained again.
    stored_seconds = [record["seconds"] for record in checkpoint["history"]]
    assert actual["history"]["seconds"][:5] == stored_seconds
    for result in (actual, expected):
        del result["seconds"]
        del result["history"]["seconds"]
    assert actual == expected
