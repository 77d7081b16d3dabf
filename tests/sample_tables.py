"""A small graph as a node table and an edge table, whose columns tests replace."""

import csv
import random

from tar_ext.datasets import load_tables

NUM_NODES = 120
NODES = range(NUM_NODES)
_rng = random.Random(0)
CLASSES = [_rng.randrange(3) for _ in NODES]
LABELS = [("ant", "bee", "cat")[index] for index in CLASSES]
SCORES = [round(_rng.gauss(0, 1), 4) for _ in NODES]
SHUFFLED_NODES = _rng.sample(NODES, NUM_NODES)
EDGES = [(node, (node + step) % NUM_NODES) for node in reversed(NODES) for step in (3, 7)]


def repeat_values(values):
    """Returns one value per node, cycling through `values`."""
    return [values[node % len(values)] for node in NODES]


def write_csv(path, rows, separator=","):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    return path


def write_tables(directory, columns=None, edges=None, separator=","):
    """Writes `columns` before `id`, `label` and `score`; a value of None removes that column."""
    columns = dict(columns or {})
    for name, cells in {"id": NODES, "label": LABELS, "score": SCORES}.items():
        columns.setdefault(name, cells)
    columns = {name: cells for name, cells in columns.items() if cells is not None}
    node_rows = [list(columns), *zip(*columns.values(), strict=True)]
    return (
        write_csv(directory / "edges.csv", edges or [("source", "target"), *EDGES], separator),
        write_csv(directory / "nodes.csv", node_rows, separator),
    )


def load_sample(directory, columns=None, edges=None, separator=",", **options):
    options.setdefault("shift", "covariate" if "domain_column" in options else "none")
    return load_tables(*write_tables(directory, columns, edges, separator), **options)


def get_edge_set(task):
    """Returns the undirected edges under the nodes' integer ids."""
    pairs = task.data.edge_index.t().tolist()
    return {frozenset(int(task.node_ids[node]) for node in pair) for pair in pairs}
