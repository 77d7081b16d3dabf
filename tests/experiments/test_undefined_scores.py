"""A score that the metric does not define is refused before training, or reported as undefined."""

from dataclasses import replace

import pytest
import torch

from experiment_cases import SMALL_GCN
from tar_ext.errors import InputError
from tar_ext.experiments import Settings, compare, run
from tar_ext.experiments.reports import format_node_report
from tar_ext.experiments.runs import train_seeds

SETTINGS = Settings(model=SMALL_GCN, epochs=1)


@pytest.fixture
def binary_task(task):
    data = task.data.clone()
    data.y = torch.arange(data.num_nodes) % 2
    return replace(task, data=data, num_classes=2, class_names=None, metric="roc_auc")


def test_test_split_of_one_class_raises_before_training(binary_task, tmp_path):
    binary_task.data.y[binary_task.data.test_mask] = 0
    message = r"test score is undefined: roc_auc .* 140 test nodes of 1 class"
    with pytest.raises(InputError, match=message):
        run(binary_task, SETTINGS, folder=tmp_path)
    with pytest.raises(InputError, match=message):
        compare(binary_task, [SETTINGS], folder=tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_empty_test_split_is_reported_by_run_and_raises_in_compare(binary_task):
    binary_task.data.test_mask.fill_(False)
    result = train_seeds(binary_task, SETTINGS)
    assert result.to_json()["undefined_scores"] == {"scores": ["test"]}
    assert "roc_auc is undefined on the split 'test'" in format_node_report(result)
    with pytest.raises(InputError, match="0 test nodes"):
        compare(binary_task, [SETTINGS])


def test_environment_of_one_class_is_reported(binary_task, tmp_path):
    data = binary_task.data
    data.y[data.test_mask & (data.domain_id == 0)] = 0
    name = binary_task.domain_names[0]
    for _ in range(2):  # the second call reads the stored result
        result = train_seeds(binary_task, SETTINGS, output_directory=tmp_path)
        assert result.to_json()["undefined_scores"] == {"test_environments": [name]}
        assert f"undefined on the test environment {name!r}" in format_node_report(result)
