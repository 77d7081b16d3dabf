from fractions import Fraction

import pytest
import torch
from torch_geometric.data import Data

from tar_ext.datasets import load_good_file
from tar_ext.datasets.task import MASKS
from tar_ext.errors import InputError


@pytest.fixture
def save_good_file(tmp_path):
    def save(name="concept", **overrides):
        attributes = {
            "x": torch.eye(5, dtype=torch.float64),
            "edge_index": torch.tensor([[0, 1], [1, 4]]),
            "y": torch.tensor([[0.0], [1], [1], [0], [1]]),
            "env_id": torch.tensor([0, 0, 0, 5, 6]),
            "domain_id": torch.tensor([0, 0, 0, 2, 1]),
            "domain": "language",
            "language": ["DE", "DE", "DE", "RU", "FR"],
            **{mask: torch.arange(5) == node for node, mask in enumerate(MASKS)},
        }
        data = Data(**attributes | overrides)
        del vars(data)["_edge_attr_cls"], vars(data)["_tensor_attr_cls"]  # as in PyG 2.0
        path = tmp_path / f"GOODTwitch/language/processed/{name}.pt"
        path.parent.mkdir(parents=True)
        torch.save((data, None), path)
        return path

    return save


def test_load_good_file_converts_attributes(save_good_file):
    task = load_good_file(save_good_file())
    assert (task.name, task.shift, task.metric) == ("goodtwitch-language", "concept", "roc_auc")
    assert (task.num_classes, task.domain_names, task.comparable) == (2, ["DE", "FR", "RU"], True)
    assert (task.data.x.dtype, task.data.y.dtype) == (torch.float32, torch.int64)
    assert task.data.y.tolist() == [0, 1, 1, 0, 1]
    assert task.data.env_id.tolist() == [0, -1, -1, -1, -1]
    assert [int(task.data[mask].nonzero()) for mask in MASKS] == [0, 1, 2, 3, 4]


def test_load_good_file_without_shift(save_good_file):
    removed_attributes = dict.fromkeys(["id_val_mask", "id_test_mask", "domain_id", "domain"])
    task = load_good_file(save_good_file("no_shift", y=torch.arange(5), **removed_attributes))
    assert (task.shift, task.metric, task.num_classes) == ("none", "accuracy", 5)
    assert torch.equal(task.data.id_val_mask, task.data.val_mask)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"extra": Fraction(1, 2)}, "not safe to load"),
        ({"train_mask": None}, "no train_mask"),
        ({"y": torch.zeros(4)}, "y has 4 values for 5 nodes"),
        ({"edge_index": torch.tensor([[0], [5]])}, "edge_index has node indices outside 0 to 4"),
    ],
)
def test_load_good_file_invalid_content_raises(save_good_file, overrides, message):
    with pytest.raises(InputError, match=message):
        load_good_file(save_good_file(**overrides))


@pytest.mark.parametrize("length", [0, 10, 2000, -10])
def test_load_good_file_truncated_file_raises(save_good_file, length):
    path = save_good_file()
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match=r"concept\.pt is corrupt"):
        load_good_file(path)
