"""Trains the cells of the accuracy tables, and stores them in results/TABLE.jsonl."""

import json
import zlib
from concurrent.futures import Executor, as_completed
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from tables import DATASET_OVERRIDES, TABLES
from tar_ext import datasets
from tar_ext.datasets.minority_region import generate_minority_region_task
from tar_ext.experiments.identity import get_run_config
from tar_ext.experiments.results import JsonObject
from tar_ext.experiments.search_space import list_method_options, list_optimizer_values
from tar_ext.experiments.settings import CommonSettings
from tar_ext.experiments.task_types import Task, get_preset_settings
from tar_ext.experiments.tuning import tune_and_run
from tar_ext.io.files import atomic_write
from tar_ext.system_info import describe_machine

RESULTS_DIRECTORY = Path(__file__).with_name("results")
_OPTIMIZER_FIELDS = ("lr", "weight_decay")

# Maps the labels of a row and a column to that cell's line in the file.
Cells = dict[tuple[str, str], JsonObject]


@dataclass(frozen=True)
class CellConfig:
    """Everything that determines the results of a cell."""

    task: Task
    settings: CommonSettings
    num_trials: int
    num_seeds: int
    fixed_options: tuple[str, ...]

    def compute_hash(self) -> int:
        """Returns a checksum. A stored cell with a different one is out of date."""
        trials = None
        if self.num_trials > 1:
            trials = (
                list_optimizer_values([self.settings], self.num_trials, self.fixed_options),
                list_method_options(self.settings.method, self.num_trials, self.fixed_options),
            )
        run_config = get_run_config(self.task, self.settings).to_json()
        return zlib.crc32(repr((run_config, self.num_seeds, trials)).encode())


@cache
def load_task(column: str) -> Task:
    name, shift = column.split()
    if name == "region":
        return generate_minority_region_task(label_noise=float(shift))
    if name in datasets.BIASED_SETS:
        return datasets.load_biased(name, train_bias=float(shift))
    if name in datasets.MOVIELENS_SETS:
        return datasets.load_movielens(name, shift)
    return datasets.load_benchmark(name, shift)


def get_cell_config(table_name: str, row_label: str, column: str) -> CellConfig:
    table = TABLES[table_name]
    row = table.rows[row_label]
    task = load_task(column)
    overrides = DATASET_OVERRIDES.get(task.name, {}) | row.overrides
    fixed_options = row.fixed_options
    if row.optimizer_row is not None:
        selected_settings = read_cells(table_name)[row.optimizer_row, column]["settings"]
        overrides |= {name: selected_settings[name] for name in _OPTIMIZER_FIELDS}
        fixed_options += _OPTIMIZER_FIELDS
    return CellConfig(
        task=task,
        settings=get_preset_settings(task, row.method, **overrides),
        num_trials=table.num_trials if row.num_trials is None else row.num_trials,
        num_seeds=table.num_seeds,
        fixed_options=fixed_options,
    )


def read_cells(table_name: str) -> Cells:
    path = RESULTS_DIRECTORY / f"{table_name}.jsonl"
    if not path.exists():
        return {}
    cells = [json.loads(line) for line in path.read_text().splitlines()]
    return {(cell["row"], cell["column"]): cell for cell in cells}


def write_cells(table_name: str, cells: Cells) -> None:
    lines = [json.dumps(cells[key], separators=(",", ":")) + "\n" for key in sorted(cells)]
    with atomic_write(RESULTS_DIRECTORY / f"{table_name}.jsonl") as file:
        file.write("".join(lines).encode())


def train_cell(table_name: str, row_label: str, column: str) -> JsonObject:
    """Tunes and trains one cell on one thread. An interrupted cell resumes from runs/."""
    torch.set_num_threads(1)
    config = get_cell_config(table_name, row_label, column)
    result = tune_and_run(
        config.task,
        config.settings,
        trials=config.num_trials,
        seeds=config.num_seeds,
        fixed=config.fixed_options,
        output_directory="runs",
    ).to_json()
    del result["summary"]
    header = {"row": row_label, "column": column, "machine": describe_machine()}
    return header | result | {"config_hash": config.compute_hash()}


def train_outdated_cells(table_name: str, executor: Executor) -> None:
    """Trains the cells that are missing or out of date, and saves the table after each one."""
    rows = TABLES[table_name].rows
    # A row with an `optimizer_row` waits for that row's results.
    independent_labels = [label for label, row in rows.items() if row.optimizer_row is None]
    dependent_labels = [label for label in rows if label not in independent_labels]
    for row_labels in (independent_labels, dependent_labels):
        _train_outdated_rows(table_name, row_labels, executor)


def _train_outdated_rows(table_name: str, row_labels: list[str], executor: Executor) -> None:
    table = TABLES[table_name]
    cells = {
        (row_label, column): cell
        for (row_label, column), cell in read_cells(table_name).items()
        if row_label in table.rows and column in table.columns
    }
    futures = []
    for row_label in row_labels:
        for column in table.columns:
            config_hash = get_cell_config(table_name, row_label, column).compute_hash()
            if cells.get((row_label, column), {}).get("config_hash") != config_hash:
                cells.pop((row_label, column), None)
                futures.append(executor.submit(train_cell, table_name, row_label, column))
    for future in as_completed(futures):
        cell = future.result()
        cells[cell["row"], cell["column"]] = cell
        write_cells(table_name, cells)
