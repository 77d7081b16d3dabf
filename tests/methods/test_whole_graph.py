import copy
import io
from itertools import combinations

import pytest
import torch
from torch.testing import assert_close

from sample_graphs import path, power_law
from tar_ext import flow_densities, geometric_reweight_reference
from tar_ext.errors import InputError
from tar_ext.methods import WholeGraphWeights

EDGE_INDEX, NUM_NODES = power_law(200, 1500)
MASK = torch.arange(NUM_NODES) % 3 > 0
TRAIN_INDEX = MASK.nonzero().squeeze(1)
LOSS = torch.rand(NUM_NODES, generator=torch.Generator().manual_seed(0)) * 3


def test_whole_graph_weights_refresh_periodically_with_unseen_nodes_unlabeled(device):
    reweight = WholeGraphWeights(EDGE_INDEX, MASK, refresh=2)
    first, second, third = TRAIN_INDEX[:60].split(20)
    for n_id in (first, second):
        weights = reweight(LOSS[n_id].to(device), n_id.to(device))
        assert_close(weights, torch.full((20,), 1 / 20, device=device))
    seen = torch.cat([first, second])
    densities = flow_densities(LOSS[seen], EDGE_INDEX, mask=seen, num_nodes=NUM_NODES)
    assert_close(reweight(LOSS[third], third), densities[third] / densities[MASK].mean() / 20)


@pytest.mark.parametrize("is_uniform", [True, False])
def test_whole_graph_weights_give_unbiased_gradient(is_uniform):
    edge_index, num_nodes = path(8)
    mask = torch.arange(num_nodes) < 6
    parameter = torch.tensor([0.3, -1.0], requires_grad=True)
    x = torch.randn(num_nodes, 2, generator=torch.Generator().manual_seed(0))
    loss = (x @ parameter - 1).square()
    reweight = WholeGraphWeights(edge_index, mask, refresh=1, step_size=0.1)
    reweight(loss[:6], torch.arange(6))
    state = copy.deepcopy(reweight.state_dict())

    batches = [torch.tensor(batch) for batch in combinations(range(6), 2)]
    probabilities = torch.ones(15) / 15 if is_uniform else torch.arange(1, 16) / 120
    inclusion = torch.zeros(num_nodes)
    for n_id, probability in zip(batches, probabilities, strict=True):
        inclusion[n_id] += probability
    expectation = 0
    for n_id, probability in zip(batches, probabilities, strict=True):
        reweight.load_state_dict(state)
        # These losses differ from the recorded ones, but must not affect this batch's weights.
        weights = reweight(5 * loss[n_id], n_id, None if is_uniform else inclusion[n_id])
        expectation = expectation + probability * (weights @ loss[n_id])

    full_loss = geometric_reweight_reference(loss, edge_index, mask=mask, step_size=0.1) @ loss
    actual = torch.autograd.grad(expectation, parameter, retain_graph=True)
    assert_close(actual, torch.autograd.grad(full_loss, parameter))


def test_whole_graph_weights_resume_and_ignore_non_finite_losses():
    original = WholeGraphWeights(EDGE_INDEX, MASK, refresh=3)
    batches = TRAIN_INDEX.split(15)
    for n_id in batches[:4]:
        original(LOSS[n_id], n_id)
    buffer = io.BytesIO()
    torch.save(original.state_dict(), buffer)
    buffer.seek(0)
    restored = WholeGraphWeights(EDGE_INDEX, MASK, refresh=3)
    restored.load_state_dict(torch.load(buffer, weights_only=True))

    original(LOSS[batches[0]], batches[0])
    restored(torch.tensor([torch.nan, torch.inf, -torch.inf]).repeat(5), batches[0])
    for n_id in batches[4:]:
        assert torch.equal(original(LOSS[n_id], n_id), restored(LOSS[n_id], n_id))


def test_whole_graph_weights_accept_empty_batch():
    assert WholeGraphWeights(EDGE_INDEX, MASK)(LOSS[:0], TRAIN_INDEX[:0]).shape == (0,)


def test_whole_graph_weights_stay_float32_in_half_precision_model():
    mask = torch.ones(100_000, dtype=torch.bool)  # 1 / 100,000 is subnormal in float16
    reweight = WholeGraphWeights(torch.tensor([[0], [1]]), mask).half()
    assert_close(reweight(torch.rand(4), torch.arange(4)), torch.full((4,), 0.25))


@pytest.mark.parametrize(
    ("error", "message", "loss", "n_id", "inclusion"),
    [
        (InputError, "outside mask", LOSS[:2], torch.tensor([0, 1]), None),
        (IndexError, "n_id .* 200", LOSS[:2], torch.tensor([1, 200]), None),
        (ValueError, "node indices", LOSS, MASK, None),
        (InputError, "3 entries", LOSS[:3], TRAIN_INDEX[:2], None),
        (ValueError, "reduction='none'", LOSS.mean(), TRAIN_INDEX[:2], None),
        (InputError, "above 0", LOSS[:2], TRAIN_INDEX[:2], torch.zeros(2)),
        (InputError, r"inclusion has shape \[3\]", LOSS[:2], TRAIN_INDEX[:2], torch.ones(3)),
    ],
)
def test_whole_graph_weights_invalid_batch_raises(error, message, loss, n_id, inclusion):
    reweight = WholeGraphWeights(EDGE_INDEX, MASK)
    with pytest.raises(error, match=message):
        reweight(loss, n_id, inclusion)
    assert reweight.num_batches == 0


def test_whole_graph_weights_read_no_device_values_after_first_batch():
    reweight = WholeGraphWeights(EDGE_INDEX, MASK)
    reweight(LOSS[:2], TRAIN_INDEX[:2])
    # Reading a value of a meta tensor raises, where that of a CUDA tensor would synchronize.
    inclusion = torch.ones(2, device="meta")
    assert reweight.eval()(LOSS[:2].to("meta"), TRAIN_INDEX[:2], inclusion).shape == (2,)


def test_whole_graph_weights_empty_mask_raises():
    with pytest.raises(InputError, match="mask selects 0 of 200 nodes"):
        WholeGraphWeights(EDGE_INDEX, torch.zeros_like(MASK))
