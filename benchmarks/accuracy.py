"""Prints the accuracy tables of docs/results.md.

python benchmarks/accuracy.py main           # from the per-seed scores in results/
python benchmarks/accuracy.py cora --train   # first trains the missing and outdated cells
"""

import argparse
import itertools
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from statistics import median

from matplotlib.figure import Figure

from cells import RESULTS_DIRECTORY, read_cells, train_outdated_cells
from tables import TABLES, Table
from tar_ext.experiments import plots
from tar_ext.experiments.results import SeedResult, compute_paired_difference, summarize_seeds
from tar_ext.formatting import format_table

# Maps the labels of a row and a column to the result of each seed.
SeedResults = dict[tuple[str, str], list[SeedResult]]


def read_seed_results(table_name: str) -> SeedResults:
    """Reads a table's cells, and adds the score `worst_group` where there are test environments."""
    results: SeedResults = {}
    for key, cell in read_cells(table_name).items():
        results[key] = [SeedResult.from_json(seed) for seed in cell["seeds"]]
        for result in results[key]:
            environment_scores = result.score_groups.get("test_environments")
            if environment_scores:
                result.scores["worst_group"] = min(environment_scores.values())
    return results


def is_complete(table_name: str) -> bool:
    """Whether every cell of the table has stored results."""
    table = TABLES[table_name]
    return read_cells(table_name).keys() >= set(itertools.product(table.rows, table.columns))


def format_tables(table_name: str) -> list[str]:
    """Returns one Markdown table for each of the table's scores."""
    table = TABLES[table_name]
    results = read_seed_results(table_name)
    return [format_score_table(table, results, name) for name in table.score_names]


def format_score_table(table: Table, results: SeedResults, score_name: str) -> str:
    published_scores = {}
    if table.show_published:
        published_scores = json.loads((RESULTS_DIRECTORY / "published.json").read_text())

    def format_difference(row: str, baseline_row: str, column: str) -> str:
        return compute_paired_difference(
            results[row, column], results[baseline_row, column], score_name
        ).format_percent()

    def format_cell(row: str, column: str) -> str:
        text = summarize_seeds(results[row, column])["scores"][score_name].format_percent()
        if table.baseline is not None and row != table.baseline:
            text += f" ({format_difference(row, table.baseline, column)})"
        if column in published_scores.get(row, {}):
            text += f" [{published_scores[row][column]:.1f}]"
        return text

    lines = []
    for row in table.rows:
        scores = [format_cell(row, column) for column in table.columns]
        seconds = median(seed.seconds for column in table.columns for seed in results[row, column])
        lines.append([row, *scores, f"{seconds:.1f}"])
    for row, baseline_row in table.differences:
        differences = [format_difference(row, baseline_row, column) for column in table.columns]
        lines.append([f"{row} minus {baseline_row}", *differences, ""])
    return format_table([score_name, *table.columns, "s per seed"], lines)


def save_stability_figure(table_name: str, metric_name: str) -> None:
    """Plots the score by test environment, with one panel per column, to results/TABLE.png."""
    table = TABLES[table_name]
    results = read_seed_results(table_name)
    figure = Figure(figsize=(11, 3.5 * len(table.columns)), layout="constrained")
    for column, panel in zip(table.columns, figure.subfigures(len(table.columns)), strict=True):
        panel.suptitle(column.replace(" 0.", ", training bias 0."))
        summaries = {row: summarize_seeds(results[row, column]) for row in table.rows}
        plots.draw_stability(panel, summaries, metric_name)
    plots.save_figure(figure, RESULTS_DIRECTORY / f"{table_name}.png")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--train", action="store_true", help="train missing and outdated cells")
    parser.add_argument(
        "--processes", type=int, default=os.cpu_count(), help="cells to train in parallel"
    )
    parser.add_argument("--draw", action="store_true", help="regenerate the figures in results/")
    args = parser.parse_args()
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as executor:
        for table_name in args.tables:
            if args.train:
                train_outdated_cells(table_name, executor)
            if not is_complete(table_name):
                print(f"{table_name} has cells without results; train them with --train\n")
                continue
            for text in format_tables(table_name):
                print(text, end="\n\n")
            metric_name = TABLES[table_name].plot_metric
            if args.draw and metric_name is not None:
                save_stability_figure(table_name, metric_name)


if __name__ == "__main__":
    main()
