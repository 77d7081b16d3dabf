"""The real full Cora and ogbn-arxiv against the split sizes of the GOOD benchmark."""

import functools

import pytest
import torch

from tar_ext.datasets import citations
from tar_ext.datasets.splits import count_neighbors
from tar_ext.datasets.task import MASKS

# The sizes of train, id_val, id_test, val and test.
SPLIT_SIZES = {
    ("cora-degree", "covariate"): [9_378, 1_979, 1_979, 3_003, 3_454],
    ("cora-degree", "concept"): [7_273, 1_558, 1_558, 3_807, 5_597],
    ("cora-word", "covariate"): [8_213, 1_979, 1_979, 3_841, 3_781],
    ("cora-word", "concept"): [7_281, 1_560, 1_560, 3_706, 5_686],
    ("arxiv-time", "covariate"): [57_073, 16_934, 16_934, 29_799, 48_603],
    ("arxiv-time", "concept"): [62_083, 13_303, 13_303, 32_560, 48_094],
    ("arxiv-degree", "covariate"): [68_607, 16_934, 16_934, 46_264, 20_604],
    ("arxiv-degree", "concept"): [58_619, 12_561, 12_561, 34_222, 51_380],
}


@pytest.fixture(scope="module", autouse=True)
def _read_each_graph_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            citations, "read_bag_of_words_graph", functools.cache(citations.read_bag_of_words_graph)
        )
        patch.setattr(citations, "read_arxiv", functools.cache(citations.read_arxiv))
        yield


@pytest.mark.parametrize(("name", "shift"), SPLIT_SIZES)
def test_load_benchmark_matches_good_split_sizes(load_real_dataset, name, shift):
    task = load_real_dataset(name, shift)
    assert [int(task.data[mask].sum()) for mask in MASKS] == SPLIT_SIZES[name, shift]
    assert (sum(task.data[mask].long() for mask in MASKS) == 1).all()
    assert task.comparable


@pytest.mark.parametrize(
    ("name", "feature_shape", "num_edges", "num_classes"),
    [
        ("cora-degree", (19_793, 8_710), 126_842, 70),
        ("arxiv-degree", (169_343, 128), 2_315_598, 40),
    ],
)
def test_load_benchmark_matches_published_graph(
    load_real_dataset, name, feature_shape, num_edges, num_classes
):
    task = load_real_dataset(name)
    data = task.data
    assert (data.x.shape, data.x.dtype) == (feature_shape, torch.float32)
    assert (data.num_edges, task.num_classes) == (num_edges, num_classes)
    degree_by_domain = torch.tensor([int(text) for text in task.domain_names])
    assert torch.equal(degree_by_domain[data.domain_id], count_neighbors(data))


def test_arxiv_time_covariate_matches_ogb_years(load_real_dataset):
    task = load_real_dataset("arxiv-time")
    years = torch.tensor([int(text) for text in task.domain_names])[task.data.domain_id]
    assert torch.equal(task.data.val_mask, years == 2018)
    assert torch.equal(task.data.test_mask, years > 2018)
