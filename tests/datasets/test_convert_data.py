import pytest
import torch
from torch_geometric.data import Data, HeteroData

from tar_ext.datasets import convert_data, load_benchmark, split_graph
from tar_ext.datasets.task import MASKS
from tar_ext.errors import InputError
from tar_ext.experiments import Settings, compare, run
from tar_ext.methods import ERM, TAR
from tar_ext.models import Backbone

INDEX = torch.arange(12)


def make_data(**overrides):
    attributes = {
        "x": torch.stack([INDEX % 2, INDEX], dim=1).double(),
        "edge_index": torch.stack([INDEX, (INDEX + 2) % 12]).int(),
        "y": INDEX % 2,
        "train_mask": INDEX < 6,
        "val_mask": (INDEX >= 6) & (INDEX < 9),
        "test_mask": INDEX >= 9,
    }
    return Data(**attributes | overrides)


def test_run_on_data_equals_run_on_its_task():
    task = load_benchmark("cbas", "concept")
    keys = ("x", "edge_index", "y", "train_mask", "val_mask", "test_mask")
    data = Data(**{key: task.data[key] for key in keys})
    settings = Settings(TAR(), Backbone(hidden=8, layers=2), epochs=3)

    (expected,) = run(task, settings)["seeds"]
    (actual,) = run(data, settings)["seeds"]

    for key in ("loss", "val", "test"):
        assert actual["history"][key] == expected["history"][key]
    assert sorted(data.keys()) == sorted(keys)


def test_compare_accepts_data():
    candidates = [Settings(method, Backbone(hidden=4), epochs=1) for method in (ERM(), TAR())]
    assert list(compare(make_data(), candidates, trials=1, seeds=2)["methods"]) == ["erm", "tar"]


@pytest.mark.parametrize("shift", ["covariate", "none"])
def test_convert_data_keeps_result_of_split_graph(shift):
    data = split_graph(load_benchmark("cbas").data, "degree", shift)
    converted = convert_data(data).data
    for key in (*MASKS, "env_id", "domain_id"):
        assert torch.equal(converted[key], data[key])


@pytest.mark.parametrize("missing", [-1.0, -100.0, torch.nan])
def test_convert_data_removes_unlabeled_nodes_from_masks(missing):
    y = (INDEX % 2).float().index_fill(0, torch.tensor([0, 11]), missing).unsqueeze(1)
    task = convert_data(make_data(y=y, train_mask=(INDEX < 6).byte()))
    assert task.num_classes == 2
    assert task.data.y.tolist() == [-1, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, -1]
    assert INDEX[task.data.train_mask].tolist() == [1, 2, 3, 4, 5]
    assert INDEX[task.data.test_mask].tolist() == [9, 10]


def test_convert_data_selects_column_of_several_splits():
    train_mask = torch.stack([INDEX < 6, (INDEX >= 3) & (INDEX < 9)], dim=1)
    data = make_data(train_mask=train_mask, val_mask=~train_mask & (INDEX < 9).unsqueeze(1))
    assert convert_data(data).shift == "split-0"
    task = convert_data(data, split_index=1)
    assert INDEX[task.data.val_mask].tolist() == [0, 1, 2]
    assert INDEX[task.data.test_mask].tolist() == [9, 10, 11]
    with pytest.raises(InputError, match="split_index is 2; expected an integer from 0 to 1"):
        convert_data(data, split_index=2)


def test_convert_data_derives_environments_from_domains():
    task = convert_data(make_data(domain_id=2020 + INDEX // 3))
    assert task.domain_names == ["2020", "2021", "2022", "2023"]
    assert task.data.env_id.tolist() == [0, 0, 0, 1, 1, 1, *[-1] * 6]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"val_mask": None}, "no val_mask.*split_graph"),
        ({"test_mask": INDEX >= 4}, "train_mask and data.test_mask have 2 nodes.*node 4"),
        ({"val_mask": INDEX >= 6}, "val_mask and data.test_mask have 3 nodes"),
        ({"val_mask": INDEX < 0}, "val_mask selects no labeled node"),
        ({"train_mask": torch.arange(6)}, "index_to_mask"),
        ({"train_mask": INDEX}, "index_to_mask"),
        ({"y": None}, "data.y is None"),
        ({"y": INDEX / 7}, "integer class indices"),
        ({"y": torch.ones(12, 3)}, r"data.y must have shape \[12\]"),
        ({"y": INDEX * 0}, "only class 0"),
        ({"y": INDEX * 10**6}, "number the classes from 0"),
        ({"x": None}, "data has no x"),
        ({"x": (1 / (INDEX - 3)).unsqueeze(1)}, r"data.x\[3, 0\] is inf"),
        ({"edge_index": torch.zeros(5, 2).long()}, r"expected \[2, num_edges\]"),
        ({"edge_index": torch.tensor([[0], [12]])}, "contains node 12"),
        ({"edge_weight": torch.ones(5)}, r"data.edge_weight has shape \[5\]"),
        ({"edge_weight": -torch.ones(12)}, "edge_weight is -1"),
        ({"time_rank": INDEX / 2}, "time_rank has dtype torch.float32"),
    ],
)
def test_convert_data_invalid_attribute_raises(overrides, message):
    with pytest.raises((InputError, IndexError), match=message):
        convert_data(make_data(**overrides))


def test_convert_data_heterogeneous_graph_raises():
    with pytest.raises(TypeError, match="to_homogeneous"):
        convert_data(HeteroData())
