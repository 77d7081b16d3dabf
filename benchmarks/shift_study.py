"""Compares diffusion with tuned ERM and with simple alternatives on real graphs.

    python benchmarks/shift_study.py [SETTING ...] [--stage STAGE] [--device cuda]

Each finished run is appended to results/shift_study.jsonl and never repeated, so the study can be
interrupted, and several processes can work on different settings. docs/diffusion.md describes the
protocol, and shift_study_report.py prints its tables.
"""

import argparse
import json
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor, nn

from tar_ext.datasets import NodeTask, load_benchmark
from tar_ext.datasets.features import reduce_features
from tar_ext.datasets.minority_region import generate_minority_region_task
from tar_ext.errors import ConvergenceWarning
from tar_ext.experiments import Settings, hide_test_nodes, run
from tar_ext.methods import METHODS
from tar_ext.models import Backbone
from tar_ext.nn import GCNConv, dropout, propagate

type Options = dict[str, Any]
type Record = dict[str, Any]

RESULTS_PATH = Path(__file__).parent / "results" / "shift_study.jsonl"
SEEDS = range(5)
FIRST_TUNING_SEED = 100
SMALL_VALIDATION_SIZE = 1000
MAX_EPOCHS = 3000
PATIENCE = 100
HIDDEN_CHANNELS = 64
CONTROLLED_BACKBONE = Backbone(hidden=16, layers=2)


@dataclass(frozen=True)
class Setting:
    """A graph and a split.

    Attributes:
        group: "development" for the graphs on which the defaults were chosen, "confirmation" for
            the other real graphs, and "controlled" for generated ones.
    """

    dataset: str
    shift: str
    group: str
    is_heterophilous: bool = False

    @property
    def name(self) -> str:
        return f"{self.dataset}/{self.shift}"

    @property
    def has_random_split(self) -> bool:
        """GOOD's splits are fixed, because published results use them."""
        return self.shift not in ("covariate", "concept") or self.dataset == "citation-networks"


SETTINGS = {
    setting.name: setting
    for setting in (
        Setting("photo", "locality", "development"),
        Setting("photo", "community", "development"),
        Setting("lastfm", "locality", "development"),
        Setting("lastfm", "community", "development"),
        Setting("planetoid-cora", "community", "development"),
        Setting("planetoid-citeseer", "none", "development"),
        Setting("webkb", "concept", "development", is_heterophilous=True),
        Setting("minesweeper", "none", "development", is_heterophilous=True),
        Setting("citation-networks", "covariate", "confirmation"),
        Setting("pubmed", "community", "confirmation"),
        Setting("cora-degree", "covariate", "confirmation"),
        Setting("arxiv-time", "covariate", "confirmation"),
        Setting("twitch", "concept", "confirmation", is_heterophilous=True),
        Setting("roman-empire", "none", "confirmation", is_heterophilous=True),
        Setting("minority-region", "0.0", "controlled"),
        Setting("minority-region", "0.2", "controlled"),
    )
}

OPTIMIZER_GRID = [
    {"lr": lr, "weight_decay": weight_decay}
    for lr, weight_decay in product((0.01, 0.03, 0.003, 0.001), (5e-4, 5e-3, 0.0))
]
# ERM often selects the grid's largest values, so a further stage searches beyond them.
EXTENDED_OPTIMIZER_GRID = [
    *OPTIMIZER_GRID,
    {"lr": 0.1, "weight_decay": 5e-4},
    {"lr": 0.1, "weight_decay": 5e-3},
    {"lr": 0.01, "weight_decay": 2e-2},
    {"lr": 0.03, "weight_decay": 2e-2},
]
ALTERNATIVE_GRIDS: dict[str, list[Options]] = {
    "propagation": [
        {"hops": 4, "teleport": 0.3},
        {"hops": 10, "teleport": 0.15},
        {"hops": 2, "teleport": 0.5},
    ],
    "self-training": [
        {"threshold": 0.9, "balance": False},
        {"threshold": 0.7, "balance": True},
        {"threshold": 0.9, "weight": 0.3, "balance": True},
    ],
    "logit-adjustment": [{"temperature": 0.25}, {"temperature": 0.5}, {"temperature": 1.0}],
    "community-dro": [
        {"rate": 0.01, "strength": 1.0},
        {"rate": 0.01, "strength": 0.5},
        {"rate": 0.1, "strength": 0.5, "min_size": 10},
    ],
}
ABLATIONS = {
    "no coverage": {"coverage": 0.0},
    "no ascent": {"ascent_rate": 0.0},
    "no targets": {"target_weight": 0.0},
}
STAGES = ("erm", "diffusion", "alternatives", "ablation", "inductive", "extended-erm")


class TwoLayerGCN(nn.Module):
    """A GCN with batch normalization, whose first propagation is computed once per snapshot."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels, HIDDEN_CHANNELS, bias=False)
        nn.init.xavier_uniform_(self.linear.weight)
        self.norm = nn.BatchNorm1d(HIDDEN_CHANNELS)
        self.conv = GCNConv(HIDDEN_CHANNELS, out_channels)
        self.propagated_by_node_count: dict[int, Tensor] = {}

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        if len(x) not in self.propagated_by_node_count:
            self.propagated_by_node_count[len(x)] = propagate(x, edge_index)
        hidden = self.norm(self.linear(self.propagated_by_node_count[len(x)])).relu_()
        return self.conv(dropout(hidden, 0.5, self.training), edge_index)


def read_records() -> Iterator[Record]:
    if RESULTS_PATH.exists():
        yield from map(json.loads, RESULTS_PATH.read_text().splitlines())


@lru_cache(maxsize=len(SEEDS) + 2)
def load_task(setting: Setting, seed: int) -> NodeTask:
    if setting.group == "controlled":
        return generate_minority_region_task(label_noise=float(setting.shift))
    split_options = {"split_seed": seed} if setting.has_random_split else {}
    return reduce_features(load_benchmark(setting.dataset, setting.shift, **split_options))


class Study:
    """Trains the runs of one setting that the results file lacks."""

    def __init__(self, setting: Setting, device: str) -> None:
        self.setting = setting
        self.device = device

    def run_stage(self, stage: str) -> None:
        optimizer = self.select_options("erm", {}, OPTIMIZER_GRID)
        if stage in ("erm", "diffusion"):
            self.train_seeds(stage, stage, optimizer)
        elif stage == "alternatives" and self.setting.shift != "none":
            for method, grid in ALTERNATIVE_GRIDS.items():
                self.train_seeds(method, method, self.select_options(method, optimizer, grid))
        elif stage == "ablation":
            for variant, options in ABLATIONS.items():
                self.train_seeds(variant, "diffusion", optimizer | options)
            if self.setting.group == "controlled":
                self.train_seeds("double ascent", "diffusion", optimizer | {"ascent_rate": 0.08})
        elif stage == "extended-erm":
            self.train_seeds(stage, "erm", self.select_options("erm", {}, EXTENDED_OPTIMIZER_GRID))
        elif stage == "inductive" and self.setting.group != "controlled":
            for method in ("erm", "diffusion"):
                self.train_seeds(f"inductive {method}", method, optimizer)

    def select_options(self, method: str, fixed: Options, grid: list[Options]) -> Options:
        """Returns the options with the best validation score, on seeds that are not reported."""

        def compute_score(options: Options, seed_count: int = 1) -> float:
            seeds = range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + seed_count)
            return fmean(self.train("tuning", method, options, seed)["val"] for seed in seeds)

        ranking = sorted((fixed | options for options in grid), key=compute_score, reverse=True)
        if load_task(self.setting, FIRST_TUNING_SEED).data.val_mask.sum() >= SMALL_VALIDATION_SIZE:
            return ranking[0]
        finalists = ranking[: max(2, len(grid) // 4)]
        return max(finalists, key=partial(compute_score, seed_count=2))

    def train_seeds(self, variant: str, method: str, options: Options) -> None:
        for seed in SEEDS:
            self.train(variant, method, options, seed)

    def train(self, variant: str, method: str, options: Options, seed: int) -> Record:
        key = {
            "setting": self.setting.name,
            "variant": variant,
            "method": method,
            "options": options,
            "seed": seed,
        }
        for record in read_records():
            if key.items() <= record.items():
                return record

        task = load_task(self.setting, seed)
        if variant.startswith("inductive"):
            task = hide_test_nodes(task)
        settings = self.create_settings(task, method, options)
        (result,) = run(task, settings, first_seed=seed, device=self.device)["seeds"]
        record = key | summarize_result(result, is_tuning=variant == "tuning")
        with RESULTS_PATH.open("a") as file:
            file.write(json.dumps(record, separators=(",", ":")) + "\n")
        print(*record.values(), f"{result['seconds']:.1f} s", flush=True)
        return record

    def create_settings(self, task: NodeTask, method: str, options: Options) -> Settings:
        method_options = dict(options)
        model = partial(TwoLayerGCN, task.data.num_features, task.num_classes)
        return Settings(
            lr=method_options.pop("lr"),
            weight_decay=method_options.pop("weight_decay"),
            method=METHODS[method](**method_options),
            model=CONTROLLED_BACKBONE if self.setting.group == "controlled" else model,
            epochs=MAX_EPOCHS,
            patience=PATIENCE,
        )


def summarize_result(result: dict[str, Any], is_tuning: bool) -> Record:
    """Selects the stored values of a seed's result. A tuning run stores no test score."""
    scores = {"val": result["scores"]["val"]}
    if not is_tuning:
        scores |= {
            "test": result["scores"]["test"],
            "last_test": result["history"]["test"][-1],
            "balanced": result["scores"]["balanced_accuracy"],
            "tail": result["scores"].get("worst_communities", math.nan),
            "worst_domain": min(result["test_environments"].values()),
        }
    rounded = {name: round(score, 4) for name, score in scores.items() if not math.isnan(score)}
    return rounded | {"epochs": len(result["history"]["loss"])}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("settings", nargs="*", choices=SETTINGS, metavar="SETTING")
    parser.add_argument("--stage", action="append", choices=STAGES, help="default: all")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    warnings.simplefilter("error", ConvergenceWarning)
    for stage in arguments.stage or STAGES:
        for name in arguments.settings or SETTINGS:
            Study(SETTINGS[name], arguments.device).run_stage(stage)


if __name__ == "__main__":
    main()
