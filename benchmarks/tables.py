"""The definitions of the accuracy tables: what each one trains and shows."""

from dataclasses import dataclass, field
from typing import Any

from minority_region import ShuffledTAR
from tar_ext.experiments.tuning import DEFAULT_TRIALS
from tar_ext.methods import (
    ERM,
    GATDVD,
    GNM,
    KLDRO,
    METHODS,
    TAR,
    GroupDRO,
    Method,
    PaperTAR,
    Stable,
    StableTAR,
)


@dataclass(frozen=True)
class Row:
    """One method with its settings.

    Attributes:
        overrides: keyword arguments of `get_preset_settings`, which replace `DATASET_OVERRIDES`.
        num_trials: if set, replaces the table's.
        fixed_options: the options that are excluded from tuning.
        optimizer_row: a row whose selected `lr` and `weight_decay` this one uses without tuning.
    """

    method: Method
    overrides: dict[str, Any] = field(default_factory=dict)
    num_trials: int | None = None
    fixed_options: tuple[str, ...] = ()
    optimizer_row: str | None = None


@dataclass(frozen=True)
class Table:
    """The labels of rows and columns are the keys of the cells in results/NAME.jsonl.

    Attributes:
        columns: each is "DATASET SHIFT", where SHIFT may be a training bias or a label noise.
        score_names: one table is printed for each.
        baseline: the row from which every other row's paired difference is shown.
        differences: pairs of rows, each of whose paired differences gets a row of its own.
        plot_metric: the metric's display name, for a table that has a figure.
        show_published: whether cells include the score from the TAR paper.
    """

    num_seeds: int
    columns: list[str]
    rows: dict[str, Row]
    score_names: tuple[str, ...] = ("test",)
    num_trials: int = 1
    baseline: str | None = None
    differences: list[tuple[str, str]] = field(default_factory=list)
    plot_metric: str | None = None
    show_published: bool = False


# To train on two cores, models are narrower than the paper's 300 channels.
DATASET_OVERRIDES: dict[str, dict[str, Any]] = {
    "cbas": {"hidden": 64},
    "webkb": {"hidden": 32},
    "webkb-as-published": {"hidden": 32},
    "planetoid-cora-degree": {"hidden": 64},
    "twitch": {"hidden": 32},
    "region": {"hidden": 16, "layers": 2},
    "citeseer": {"epochs": 200},
}

_RISK_METHODS = ("vrex", "groupdro", "kl-dro")
_OTHER_METHODS = ("irm", "coral", "dann", "srgnn", "eerm", "flood", "cit")
_MAIN_METHODS = {"erm": ERM(), "tar-paper": PaperTAR(), "tar": TAR()}
_PROTOCOL_OVERRIDES: dict[str, dict[str, Any]] = {
    "whole graph": {"hidden": 300},
    "whole graph, 1,000 epochs": {"hidden": 300, "epochs": 1000},
    "sampled": {"hidden": 300, "sampler": "walks"},
}


def _get_shift_columns(*dataset_names: str) -> list[str]:
    return [f"{name} {shift}" for name in dataset_names for shift in ("covariate", "concept")]


def _create_comparison_rows(*baseline_names: str) -> dict[str, Row]:
    rows = {name: Row(METHODS[name]()) for name in ("erm", *baseline_names, "tar-paper", "tar")}
    rows["tar, untuned"] = Row(TAR(), num_trials=1)
    return rows


TABLES = {
    "main": Table(
        num_seeds=5,
        columns=_get_shift_columns("cbas", "webkb"),
        rows={
            "erm": Row(ERM(), num_trials=DEFAULT_TRIALS),
            "tar": Row(TAR(), optimizer_row="erm"),
            "tar-paper": Row(PaperTAR(), optimizer_row="erm"),
            "diffusion": Row(METHODS["diffusion"](), optimizer_row="erm"),
        },
        baseline="erm",
    ),
    "small": Table(
        num_seeds=10,
        columns=_get_shift_columns("cbas", "webkb-as-published"),
        rows=_create_comparison_rows(*_RISK_METHODS, *_OTHER_METHODS),
        num_trials=DEFAULT_TRIALS,
        baseline="erm",
        show_published=True,
    ),
    "webkb": Table(
        num_seeds=5,
        columns=_get_shift_columns("webkb"),
        rows=_create_comparison_rows(*_RISK_METHODS),
        num_trials=DEFAULT_TRIALS,
        baseline="erm",
    ),
    "twitch": Table(
        num_seeds=5,
        columns=_get_shift_columns("twitch"),
        rows=_create_comparison_rows(*_RISK_METHODS),
        num_trials=DEFAULT_TRIALS,
        baseline="erm",
        show_published=True,
    ),
    "cora": Table(
        num_seeds=5,
        columns=_get_shift_columns("planetoid-cora-degree"),
        rows=_create_comparison_rows(*_RISK_METHODS),
        num_trials=DEFAULT_TRIALS,
        baseline="erm",
    ),
    "ablation": Table(
        num_seeds=5,
        columns=_get_shift_columns("cbas", "webkb", "planetoid-cora-degree", "twitch"),
        rows={
            "erm": Row(ERM()),
            "tar": Row(TAR()),
            "no reweighting": Row(TAR(steps=0)),
            "no extrapolation": Row(TAR(feature_swap=0.0)),
        },
        baseline="erm",
    ),
    "paper-ablation": Table(
        num_seeds=5,
        columns=_get_shift_columns("cbas", "webkb"),
        rows={
            "erm": Row(ERM()),
            "tar-paper": Row(PaperTAR()),
            "no reweighting": Row(PaperTAR(steps=0)),
            "no extrapolation": Row(PaperTAR(edge_drop=0.0, feature_mask=0.0)),
            "TAR-N": Row(PaperTAR(neighbours=5)),
        },
        baseline="erm",
    ),
    "steps": Table(
        num_seeds=5,
        columns=_get_shift_columns("cbas", "webkb"),
        rows={f"{steps} steps": Row(TAR(steps=steps)) for steps in (0, 1, 3, 10, 20)},
    ),
    "polynormer": Table(
        num_seeds=5,
        columns=_get_shift_columns("cbas"),
        rows={
            name: Row(method, {"model": "polynormer", "lr": 0.003})
            for name, method in _MAIN_METHODS.items()
        },
        baseline="erm",
    ),
    "protocol": Table(
        num_seeds=3,
        columns=_get_shift_columns("cbas"),
        rows={
            f"{name}, {protocol}": Row(method, overrides)
            for protocol, overrides in _PROTOCOL_OVERRIDES.items()
            for name, method in _MAIN_METHODS.items()
        },
    ),
    "region": Table(
        num_seeds=10,
        columns=["region 0.0", "region 0.2"],
        rows={
            "erm": Row(ERM()),
            "kl-dro": Row(KLDRO()),
            "the flow": Row(TAR(feature_swap=0.0), fixed_options=("feature_swap",)),
            "the flow, on a shuffled graph": Row(
                ShuffledTAR(feature_swap=0.0), fixed_options=("feature_swap",)
            ),
            "the flow, the paper's range": Row(
                PaperTAR(edge_drop=0.0, feature_mask=0.0),
                fixed_options=("edge_drop", "feature_mask"),
            ),
            "groupdro, told the regions": Row(GroupDRO()),
        },
        score_names=("worst_group",),
        num_trials=DEFAULT_TRIALS,
        baseline="erm",
    ),
    "citeseer": Table(
        num_seeds=10,
        columns=["citeseer 0.7", "citeseer 0.8", "citeseer 0.9"],
        rows={
            "GCN": Row(ERM(), {"model": "gcn"}),
            "GAT": Row(ERM(), {"model": "gat"}),
            "SGC": Row(ERM(), {"model": "sgc"}),
            "APPNP": Row(ERM(), {"model": "appnp"}),
            "GNM": Row(GNM()),
            "GAT-DVD": Row(GATDVD()),
            "stable": Row(Stable()),
            "stable+tar": Row(StableTAR()),
        },
        score_names=("average_score", "stability_error"),
        differences=[("stable", "GAT"), ("stable+tar", "GAT")],
        plot_metric="accuracy",
    ),
    "movielens": Table(
        num_seeds=3,
        columns=["ml-100k gender", "ml-100k age", "ml-100k time"],
        rows={
            "LightGCN": Row(ERM(), {"model": "lightgcn"}),
            "NGCF": Row(ERM(), {"model": "ngcf"}),
            "stable": Row(Stable()),
        },
        score_names=(
            "average_score",
            "stability_error",
            "ndcg_average_score",
            "ndcg_stability_error",
        ),
        differences=[("stable", "NGCF"), ("stable", "LightGCN")],
        plot_metric="Recall@20",
    ),
}
