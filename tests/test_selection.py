import pytest
import torch

from tar_ext.methods import biased_selection

GROUP = torch.arange(40_000) % 2 == 0


def test_biased_selection_frequencies_match_biases():
    mask = torch.arange(40_000) < 30_000
    selected = biased_selection(GROUP, [0, 0.2, 1], mask, torch.Generator().manual_seed(0)).float()
    assert selected[:, GROUP & mask].mean(1).tolist() == pytest.approx([0, 0.2, 1], abs=0.01)
    assert selected[:, ~GROUP & mask].mean(1).tolist() == pytest.approx([1, 0.8, 0], abs=0.01)
    assert not selected[:, ~mask].any()


def test_biased_selection_selects_at_least_one_node():
    assert biased_selection(GROUP, [0], mask=GROUP).sum() == 1
