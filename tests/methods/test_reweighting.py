import pytest
import torch
from torch.testing import assert_close

from tar_ext import Graph
from tar_ext.methods import Batch
from tar_ext.methods.loss_memory import LossMemory
from tar_ext.methods.reweighting import CachedReweighter, FullBatchReweighter, UniformReweighter

GRAPH = Graph(torch.tensor([[0, 1, 2], [1, 2, 3]]), 4)
MASK = torch.ones(4, dtype=torch.bool)
ENV_MASK = torch.tensor([True, False, True, False])
LOSSES = torch.tensor([1.0, 2.0, 3.0, 4.0])


class ProportionalMemory(LossMemory):
    def compute_weights(self):
        return self.losses / self.losses.sum()


def reweight_proportionally(losses, graph, mask):
    return losses * mask / losses[mask].sum()


def create_batch(n_id=None):
    y = torch.zeros(4, dtype=torch.long)
    return Batch(torch.zeros(4, 1), GRAPH, y, MASK, y, y, 2, n_id)


def test_uniform_reweighter_averages_each_environment():
    reweighter = UniformReweighter()
    reweight_env = reweighter.create_env_reweight(create_batch())
    assert reweighter.compute_weights(LOSSES, create_batch()).tolist() == [0.25] * 4
    assert reweight_env(LOSSES, ENV_MASK, 1).tolist() == [0.5, 0, 0.5, 0]
    assert reweighter.weights is None


def test_full_batch_reweighter_records_only_observed_environment():
    reweighter = FullBatchReweighter(reweight_proportionally)
    batch = create_batch()
    reweight_env = reweighter.create_env_reweight(batch)
    assert_close(reweight_env(LOSSES, batch.mask.clone(), 0), LOSSES / 10)
    assert reweight_env(LOSSES, ENV_MASK, 1).tolist() == [0.25, 0, 0.75, 0]
    reweight_env(LOSSES.flip(0), batch.mask, 2)
    assert_close(reweighter.node_losses, LOSSES)
    assert_close(reweighter.weights, LOSSES / 10)


def test_cached_reweighter_looks_up_before_recording():
    reweighter = CachedReweighter(ProportionalMemory(GRAPH, MASK, refresh=1))
    batch = create_batch(n_id=torch.tensor([3, 2, 1, 0]))
    assert reweighter.compute_weights(LOSSES, batch).tolist() == [0.25] * 4
    assert_close(reweighter.weights, LOSSES.flip(0) / 10)
    assert_close(reweighter.compute_weights(torch.ones(4), batch), LOSSES / 10)


def test_cached_reweighter_uses_one_lookup_per_iteration():
    memory = ProportionalMemory(GRAPH, MASK, refresh=1)
    memory.record(LOSSES, torch.arange(4))
    reweight_env = CachedReweighter(memory).create_env_reweight(create_batch(torch.arange(4)))
    assert_close(reweight_env(LOSSES.flip(0), MASK, 0), LOSSES / 10)
    assert reweight_env(torch.ones(4), ENV_MASK, 1).tolist() == pytest.approx([0.25, 0, 0.75, 0])
    assert_close(memory.losses, LOSSES.flip(0))
    assert memory.num_batches == 2
