import inspect
import json
import re
from dataclasses import fields

import pytest
import typer

from tar_ext import datasets
from tar_ext.cli import app, data
from tar_ext.cli.options import DataOptions
from tar_ext.graph.sampling import SAMPLERS
from tar_ext.methods import METHODS
from tar_ext.models import MODELS
from tar_ext.models.recommenders import RECOMMENDERS

COMMANDS = typer.main.get_command(app).commands
LOADER_OPTIONS = {
    "load_tables": data.GRAPH_TABLE_OPTIONS,
    "load_interactions": data.INTERACTION_TABLE_OPTIONS,
    "load_benchmark": data.BENCHMARK_OPTIONS,
    "load_biased": data.BIASED_SET_OPTIONS,
    "load_movielens": data.MOVIELENS_OPTIONS,
}


def test_help_does_not_import_torch(run_python):
    process = run_python("-X", "importtime", "-m", "tar_ext", "train", "--help")
    assert "--dataset" in process.stdout
    assert " torch" not in process.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_help_describes_every_parameter(command):
    assert [parameter.name for parameter in COMMANDS[command].params if not parameter.help] == []


@pytest.mark.parametrize("command", ["train", "compare"])
@pytest.mark.parametrize(
    ("flag", "choices"),
    [
        ("--dataset", [*datasets.BENCHMARKS, *datasets.BIASED_SETS, *datasets.MOVIELENS_SETS]),
        ("--method", METHODS),
        ("--model", [*MODELS, *RECOMMENDERS]),
        ("--sampler", SAMPLERS),
    ],
)
def test_help_lists_every_choice(command, flag, choices):
    (parameter,) = [parameter for parameter in COMMANDS[command].params if flag in parameter.opts]
    assert set(choices) <= set(re.findall(r"[\w+-]+", parameter.help))


@pytest.mark.parametrize("loader_name", LOADER_OPTIONS)
def test_loader_options_match_loader_signature(loader_name):
    parameter_names = inspect.signature(getattr(datasets, loader_name)).parameters.keys()
    assert LOADER_OPTIONS[loader_name] == parameter_names - {"name", "root"}


def test_data_options_match_loader_options():
    expected = {"dataset"}.union(*LOADER_OPTIONS.values())
    assert {field.name for field in fields(DataOptions)} == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {}),
        ("--descending --ascending", {"descending": False}),
        ("--ascending --descending --directed", {"descending": True, "directed": True}),
        ("--split-seed 1 --split-seed=0", {"split_seed": 0}),
        ("--missing-labels -1 --missing-labels=?", {"missing_labels": ["-1", "?"]}),
    ],
)
def test_train_passes_only_specified_flags_to_loader(run_cli, monkeypatch, flags, expected):
    calls = []

    def record_call(edges, nodes, **options):
        calls.append(options)
        raise SystemExit

    monkeypatch.setitem(vars(datasets), "load_tables", record_call)
    run_cli(f"train --edges edges.csv --nodes nodes.csv {flags}")
    assert calls == [expected]


def test_train_passes_flags_to_settings(run_cli):
    output = run_cli(
        "train --dataset=cbas --epochs 9 --epochs=1 --hidden 8 --layers 2 --weight-decay 0.1 "
        "--sampler neighbours --batch-size 200 --fanout 3 --fanout=2 --select id_val "
        "--method tar --option feature-swap=0.5 --option=steps=3 --json"
    )
    settings = json.loads(output)["settings"]
    assert settings.items() >= {"epochs": 1, "weight_decay": 0.1, "select": "id_val"}.items()
    assert settings["method"].items() >= {"name": "tar", "feature_swap": 0.5, "steps": 3}.items()
    assert settings["model"].items() >= {"name": "gcn", "hidden": 8, "layers": 2}.items()
    assert settings["sampler"] == {"name": "neighbours", "batch_size": 200, "fanout": [3, 2]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train", "--dataset"),
        ("train --dataset cbass", "unknown data set 'cbass'.*cbas"),
        ("train --dataset cbas --method dro", "unknown method 'dro'"),
        ("train --dataset cbas --model gin", "model.*'gin'"),
        ("train --dataset cbas --option gamma=1", "unknown option 'gamma'.*ascent_rate"),
        ("train --dataset cbas --method tar --option steps=many", "steps=10"),
        ("train --dataset cbas --method tar --option beta=-1", "beta.* -1"),
        ("train --dataset cbas --method stable --option biases=0.5", "(two|2).*environments"),
        ("train --dataset cbas --method stable --model gcn", "attention"),
        ("train --dataset cbas --model gat --heads 7", "hidden.*7"),
        ("train --dataset cbas --method eerm --sampler walks", "eerm"),
        ("train --dataset cbas --train-bias 0.7", "--train-bias does not apply to cbas"),
        ("train --dataset citeseer --shift concept --no-download", "--shift does not apply"),
        ("train --dataset cbas --epochs 0", r"epochs.* 0\b"),
        ("train --dataset cbas --seeds 0", r"seeds.* 0\b"),
        ("train --dataset cbas --device tpu9", "--device tpu9"),
        ("train --edges absent.csv --nodes absent.csv", "absent.csv"),
        ("train --dataset cbas --shift age", "shift.*age"),
        ("train --dataset cbas --batch-size 9", "--batch-size does not apply"),
        ("train --dataset cbas --sampler clusters", "unknown sampler 'clusters'"),
        ("train --dataset cbas --sampler neighbours --fanout 0", r"fanout.* 0\b"),
        ("train --dataset cbas --min-rating 4", "--min-rating does not apply"),
        ("train --dataset ml-1m --shift concept", "--shift.*'concept'"),
        ("train --dataset cbas --method absent:Method", "cannot be imported"),
        ("train --dataset cbas --method my-file:Method", "cannot be imported"),
        ("train --dataset cbas --method json:JSONDecoder", "not a subclass"),
        ("train --dataset cbas --method kl-dro --option temperature=0", r"temperature.* 0\b"),
        ("compare --dataset cbas --trials 0", r"trials.* 0\b"),
        ("bench --workload nope", "workload.*'nope'"),
    ],
)
def test_invalid_input_exits_with_message(run_cli, tmp_path, arguments, message):
    assert re.search(f"^error: .*{message}", run_cli(arguments, expect_failure=True))
    assert list(tmp_path.iterdir()) == []


def test_internal_value_error_propagates(run_cli, monkeypatch):
    def raise_value_error(options):
        raise ValueError("a bug")

    monkeypatch.setattr(data, "load_task", raise_value_error)
    with pytest.raises(ValueError, match="a bug"):
        run_cli("train --dataset cbas")
