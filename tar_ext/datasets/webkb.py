"""GOOD-WebKB: predicts the category of a web page. The domain is the university."""

from pathlib import Path
from random import Random

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.utils import coalesce

from tar_ext.datasets.edges import read_edge_list
from tar_ext.datasets.partition import make_concept_partition, make_holdout_partition
from tar_ext.datasets.splits import apply_partition
from tar_ext.datasets.task import NodeTask
from tar_ext.errors import InputError
from tar_ext.io.download import RawFile, require_files
from tar_ext.io.parsing import read_array, wrap_parse_errors

COMMIT = "1124af17444d7fd09686504ec46caa3f39f4f632"  # contains the corrected Cornell file
BASE_URL = f"https://raw.githubusercontent.com/bingzhewei/geom-gcn/{COMMIT}/new_data"
NODE_FILE = "out1_node_feature_label.txt"
EDGE_FILE = "out1_graph_edges.txt"
UNIVERSITIES = ("wisconsin", "cornell", "texas")  # in node order
# Each university indexes the classes differently. These map its indices to Wisconsin's.
CLASS_MAPPINGS = {
    "wisconsin": (0, 1, 2, 3, 4),
    "cornell": (1, 0, 3, 2, 4),
    "texas": (1, 0, 4, 2, 3),
}
NUM_CLASSES = 5
CONCEPT_BIAS = (0.85, 0.75, 0.85, 0.8)


def load_webkb(shift: str, seed: int, root: Path, download: bool, align_classes: bool) -> NodeTask:
    """Loads the disjoint union of the three graphs. GOOD's version does not align the classes."""
    graphs = _read_graphs(root, download)
    if align_classes:
        for university, graph in graphs.items():
            graph.y = torch.tensor(CLASS_MAPPINGS[university])[graph.y]
    data = _concatenate_graphs(list(graphs.values()))
    node_universities = np.repeat(list(graphs), [graph.num_nodes for graph in graphs.values()])
    domain_names, domain_id = np.unique(node_universities, return_inverse=True)

    rng = Random(seed)
    cornell, texas, wisconsin = (np.flatnonzero(domain_id == rank) for rank in range(len(graphs)))
    val, test = np.split(wisconsin, [len(wisconsin) // 2])
    # Also computed for a concept shift: GOOD draws both splits from one generator, in order.
    partition = make_holdout_partition([cornell, texas], val, test, int(data.num_nodes * 0.1), rng)
    if shift == "concept":
        partition = make_concept_partition(domain_id, data.y.numpy(), rng, CONCEPT_BIAS)
    return NodeTask(
        name="webkb" if align_classes else "webkb-as-published",
        shift=shift,
        data=apply_partition(data, partition, domain_id),
        num_classes=NUM_CLASSES,
        domain_names=domain_names.tolist(),
        comparable=not align_classes,
    )


def _read_graphs(root: Path, download: bool) -> dict[str, Data]:
    files = [
        RawFile(f"WebKB/{university}/raw/{name}", f"{BASE_URL}/{university}/{name}")
        for university in UNIVERSITIES
        for name in (NODE_FILE, EDGE_FILE)
    ]
    require_files(root, files, download)
    graphs = {name: _read_graph(root / "WebKB" / name / "raw") for name in UNIVERSITIES}
    if torch.equal(graphs["cornell"].x, graphs["texas"].x):
        raise InputError(
            f"{root / 'WebKB/cornell/raw' / NODE_FILE} is a copy of Texas's file, a known error "
            f"in older downloads; delete it, or replace it with {BASE_URL}/cornell/{NODE_FILE}"
        )
    return graphs


def _read_graph(directory: Path) -> Data:
    # The columns are the node index, the comma-separated features and the class index.
    rows = read_array(directory / NODE_FILE, object, delimiter="\t", skiprows=1)
    with wrap_parse_errors(directory / NODE_FILE):
        nodes = rows[:, 0].astype(np.int64)
        y = rows[:, 2].astype(np.int64)
        x = np.loadtxt(rows[:, 1], np.float32, delimiter=",")
        if not np.array_equal(nodes, np.arange(len(nodes))):
            raise ValueError("its node indices are not consecutive from 0")
        if y.min() < 0 or y.max() >= NUM_CLASSES:
            raise ValueError(f"it has class indices outside 0 to {NUM_CLASSES - 1}")
    edge_index = read_edge_list(directory / EDGE_FILE, len(y), delimiter="\t", skiprows=1)
    return Data(x=torch.from_numpy(x), edge_index=edge_index, y=torch.from_numpy(y))


def _concatenate_graphs(graphs: list[Data]) -> Data:
    """Returns the disjoint union of `graphs`, without duplicate edges."""
    edge_indices = []
    node_offset = 0
    for graph in graphs:
        edge_indices.append(graph.edge_index + node_offset)
        node_offset += graph.num_nodes
    return Data(
        x=torch.cat([graph.x for graph in graphs]),
        edge_index=coalesce(torch.cat(edge_indices, dim=1)),
        y=torch.cat([graph.y for graph in graphs]),
    )
