"""`tar-ext predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tar_ext.cli.shared import DeviceOption, JsonOption, choose_device, print_json
from tar_ext.formatting import format_percent, format_table

_GROUP_LABELS = {"all": "all", "unseen": "outside training and validation"}


def predict(
    run_directory: Annotated[
        Path, Argument(metavar="RUN", help="The directory of a run that was trained on tables.")
    ],
    *,
    edges: Annotated[Path, Option(help="The edge table.")],
    nodes: Annotated[
        Path,
        Option(help="The node table, with the run's columns in any order. Labels are optional."),
    ],
    output_path: Annotated[
        Path, Option("--out", help="The CSV file for id, prediction and confidence.")
    ],
    seed: Annotated[
        int | None, Option(help="The seed to apply. Default: the mean of all finished seeds.")
    ] = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Predict the classes of a new graph with a trained run, and score its labeled nodes."""
    from tar_ext import experiments

    predictions = experiments.predict(
        run_directory,
        edges,
        nodes,
        output_path=output_path,
        seed=seed,
        device=choose_device(device),
    )
    node_count = len(predictions.node_ids)
    seeds = predictions.seeds
    if as_json:
        summary = {"output": str(output_path), "node_count": node_count, "seeds": seeds}
        print_json(summary | {"scores": predictions.scores})
        return
    source = f"seed {seeds[0]}" if len(seeds) == 1 else f"the mean of {len(seeds)} seeds"
    print(f"wrote {node_count:,} predictions of {source} to {output_path}")
    if predictions.scores:
        print(f"\n{_format_scores(predictions.scores)}")


def _format_scores(scores: dict[str, dict[str, float | None]]) -> str:
    from tar_ext.experiments.evaluation.text import SCORE_LABELS

    names = [name for name in SCORE_LABELS if name in scores["all"]]
    rows = []
    for group, values in scores.items():
        cells = [_format_score(values[name]) for name in names]
        rows.append([_GROUP_LABELS[group], f"{values['node_count']:,}", *cells])
    header = ["labeled nodes", "count", *(f"{SCORE_LABELS[name]} in %" for name in names)]
    return format_table(header, rows)


def _format_score(score: float | None) -> str:
    return "undefined" if score is None else format_percent(score)
