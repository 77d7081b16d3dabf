"""The registry of node classification benchmarks."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch_geometric.data import Data

from tar_ext.datasets.cbas import generate_cbas
from tar_ext.datasets.choices import check_dataset_name, check_shift
from tar_ext.datasets.citation_networks import load_citation_networks
from tar_ext.datasets.citations import load_arxiv, load_cora
from tar_ext.datasets.lastfm import read_lastfm
from tar_ext.datasets.npz_graphs import (
    CORA_FILE,
    MINESWEEPER_FILE,
    PHOTO_FILE,
    PUBMED_FILE,
    ROMAN_EMPIRE_FILE,
    read_bag_of_words_graph,
    read_heterophilous_graph,
)
from tar_ext.datasets.partition import GOOD_SEED
from tar_ext.datasets.planetoid import read_planetoid
from tar_ext.datasets.splits import SHIFTS, count_neighbors, split_graph
from tar_ext.datasets.storage import resolve_root
from tar_ext.datasets.structural import STRUCTURAL_SHIFTS, get_domain_names
from tar_ext.datasets.task import Metric, NodeTask
from tar_ext.datasets.twitch import load_twitch
from tar_ext.datasets.webkb import load_webkb
from tar_ext.io.files import StrPath


class _Benchmark(NamedTuple):
    """A loader and the size of the published graph.

    `load` takes `shift` ("covariate" or "concept"), `seed`, `root` and `download`.
    The size detects a raw file that is truncated at the end of a line and therefore still parses.
    """

    load: Callable[[str, int, Path, bool], NodeTask]
    num_nodes: int
    num_edges: int
    default_shift: str = "covariate"


def _load_degree_task(
    read: Callable[[Path, bool], Data],
    metric: Metric,
    shift: str,
    seed: int,
    root: Path,
    download: bool,
) -> NodeTask:
    """Loads a graph that has no domains of its own, with the degree as the domain."""
    graph = read(root, download)
    data = Data(x=graph.x, edge_index=graph.edge_index, y=graph.y)
    degree = count_neighbors(data)
    return NodeTask(
        name="",  # `load_benchmark` sets it
        shift=shift,
        data=split_graph(data, degree, shift, descending=True, seed=seed),
        num_classes=int(data.y.max()) + 1,
        metric=metric,
        domain_names=[str(value) for value in degree.unique().tolist()],
    )


def _define_graph(
    read: Callable[[Path, bool], Data], num_nodes: int, num_edges: int, metric: Metric = "accuracy"
) -> _Benchmark:
    return _Benchmark(partial(_load_degree_task, read, metric), num_nodes, num_edges, "locality")


_BENCHMARKS = {
    "cbas": _Benchmark(lambda shift, seed, *_: generate_cbas(shift, seed), 700, 3_962),
    "webkb": _Benchmark(partial(load_webkb, align_classes=True), 617, 1_138),
    "webkb-as-published": _Benchmark(partial(load_webkb, align_classes=False), 617, 1_138),
    "twitch": _Benchmark(load_twitch, 34_118, 858_226),
    "cora-word": _Benchmark(partial(load_cora, domain="word"), 19_793, 126_842),
    "cora-degree": _Benchmark(partial(load_cora, domain="degree"), 19_793, 126_842),
    "arxiv-time": _Benchmark(partial(load_arxiv, domain="time"), 169_343, 2_315_598),
    "arxiv-degree": _Benchmark(partial(load_arxiv, domain="degree"), 169_343, 2_315_598),
    "planetoid-cora-degree": _Benchmark(
        partial(_load_degree_task, partial(read_planetoid, "Cora"), "accuracy"), 2_708, 10_556
    ),
    "planetoid-cora": _define_graph(partial(read_planetoid, "Cora"), 2_708, 10_556),
    "planetoid-citeseer": _define_graph(partial(read_planetoid, "CiteSeer"), 3_327, 9_104),
    "cora-full": _define_graph(partial(read_bag_of_words_graph, CORA_FILE), 19_793, 126_842),
    "pubmed": _define_graph(partial(read_bag_of_words_graph, PUBMED_FILE), 19_717, 88_648),
    "photo": _define_graph(partial(read_bag_of_words_graph, PHOTO_FILE), 7_650, 238_162),
    "lastfm": _define_graph(read_lastfm, 7_624, 55_612),
    "roman-empire": _define_graph(
        partial(read_heterophilous_graph, ROMAN_EMPIRE_FILE), 22_662, 65_854
    ),
    "minesweeper": _define_graph(
        partial(read_heterophilous_graph, MINESWEEPER_FILE), 10_000, 78_804, metric="roc_auc"
    ),
    "citation-networks": _Benchmark(load_citation_networks, 23_779, 77_542),
}
BENCHMARKS = tuple(_BENCHMARKS)


def load_benchmark(
    name: str,
    shift: str | None = None,
    *,
    split_seed: int = GOOD_SEED,
    root: StrPath | None = None,
    download: bool = True,
) -> NodeTask:
    """Builds a benchmark from its raw files and splits it.

    Args:
        name: One of `BENCHMARKS`.
        shift: A shift of `split_graph`. "covariate" and "concept" use the benchmark's own domains,
            or the degree if it has none. Defaults to "covariate" for GOOD's benchmarks,
            "planetoid-cora-degree" and "citation-networks", and otherwise to "locality".
        split_seed: The random seed of the split. The default reproduces GOOD's splits.
        root: The data directory. Defaults to `TAR_EXT_DATA`.
        download: If True, missing raw files are downloaded.

    Returns:
        The task. If the graph does not have its published size, a warning is issued and
        `comparable` is False.

    Raises:
        FileNotFoundError: Raw files are missing and were not downloaded. The message lists their
            paths and URLs.
        InputError: `name` or `shift` is invalid, or a raw file is corrupt.
    """
    check_dataset_name(name, BENCHMARKS)
    benchmark = _BENCHMARKS[name]
    if shift is None:
        shift = benchmark.default_shift
    check_shift(shift, SHIFTS)
    root = resolve_root(root)
    if shift in ("covariate", "concept"):
        task = benchmark.load(shift, split_seed, root, download)
    else:
        task = benchmark.load("covariate", GOOD_SEED, root, download)
        task = _replace_split(task, shift, split_seed)
    task = replace(task, name=name, comparable=task.comparable and split_seed == GOOD_SEED)
    if task.data.num_nodes == benchmark.num_nodes and task.data.num_edges == benchmark.num_edges:
        return task
    warnings.warn(
        f"The files of {name} under {root} give {task.data.num_nodes:,} nodes and "
        f"{task.data.num_edges:,} edges, but the published graph has {benchmark.num_nodes:,} and "
        f"{benchmark.num_edges:,}. A file may be truncated or edited; delete the files to download "
        "them again.",
        stacklevel=2,
    )
    return replace(task, comparable=False)


def _replace_split(task: NodeTask, shift: str, seed: int) -> NodeTask:
    """Splits the graph of `task` again, by a structural `shift` or by "none"."""
    if shift in STRUCTURAL_SHIFTS:
        data = split_graph(task.data, shift=shift, seed=seed)
        task = replace(task, domain_names=get_domain_names(shift))
    else:
        data = split_graph(task.data, "domain_id", shift, seed=seed)
    return replace(task, shift=shift, data=data, comparable=False)
