import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from sample_graphs import power_law
from tar_ext import Graph, geometric_reweight_reference
from tar_ext.datasets.edges import symmetrize_edges
from tar_ext.errors import InputError
from tar_ext.methods import TAR, PaperTAR

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

NUM_NODES = 400
EDGE_INDEX = symmetrize_edges(*power_law(NUM_NODES, 4000))
NUM_EDGES = EDGE_INDEX.shape[1]
MASK = torch.arange(NUM_NODES) % 2 == 0
X = torch.ones(NUM_NODES, 500)
PATH_EDGE_INDEX = torch.tensor([[0, 1, 2], [1, 2, 3]])


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_extrapolate_drops_undirected_edges_and_masks_columns(is_sparse):
    tar = PaperTAR(edge_drop=0.3, feature_mask=0.4)
    x, edge_index = tar.extrapolate(X.to_sparse_csr() if is_sparse else X, EDGE_INDEX)
    assert torch.equal(edge_index, EDGE_INDEX[:, tar.edge_mask])
    assert torch.equal(symmetrize_edges(edge_index, NUM_NODES), edge_index)
    assert edge_index.shape[1] / NUM_EDGES == pytest.approx(0.7, abs=0.03)
    x = x.to_dense()
    assert torch.equal(x, x[:1].expand(NUM_NODES, -1))
    assert float(x.mean()) == pytest.approx(0.6, abs=0.06)
    assert X.all()


@pytest.mark.parametrize("progress", [0, 0.5, 1])
def test_extrapolate_swaps_features_in_proportion_to_progress(progress):
    x = torch.rand(NUM_NODES, 9) * (torch.rand(NUM_NODES, 9) < 0.4)
    x[:, 0] = torch.arange(NUM_NODES)

    def swap_features(features):
        torch.manual_seed(1)
        tar = TAR(feature_swap=0.6)
        swapped, edge_index = tar.extrapolate(features, EDGE_INDEX, progress, mask=MASK)
        assert swapped.layout == features.layout
        assert edge_index is EDGE_INDEX
        return swapped.to_dense()

    swapped = swap_features(x)
    donor_index = swapped[:, 0].long()
    assert torch.equal(swapped, x[donor_index])
    assert torch.equal(swap_features(x.to_sparse_csr()), swapped)
    assert (MASK[donor_index] | (donor_index == torch.arange(NUM_NODES))).all()
    swapped_fraction = float((donor_index != torch.arange(NUM_NODES)).float().mean())
    assert swapped_fraction == pytest.approx(0.6 * progress, rel=0.2)


def get_donors(tar, x, edge_index, **options):
    """Returns the set of donors of one step, given that `x[i, 0]` is i."""
    donor_index = tar.extrapolate(x, edge_index, 1.0, **options)[0].to_dense()[:, 0].long()
    return set(donor_index[donor_index != torch.arange(NUM_NODES)].tolist())


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("mask", [torch.arange(NUM_NODES) < 3, torch.tensor([2, 0, 1])])
def test_extrapolate_without_mask_uses_mask_of_latest_loss_on_same_nodes(mask, is_sparse):
    def create_features(offset=0):
        x = torch.arange(NUM_NODES).unsqueeze(1) + torch.tensor([0.0, offset])
        return x.to_sparse_csr() if is_sparse else x

    tar = TAR()
    assert get_donors(tar, create_features(), EDGE_INDEX) == set()
    tar.loss(torch.ones(3), mask)
    assert get_donors(tar, create_features(), EDGE_INDEX.clone()) == {0, 1, 2}
    for x, edge_index in [(create_features(1), EDGE_INDEX), (create_features(), PATH_EDGE_INDEX)]:
        with pytest.warns(UserWarning, match="mask=train_mask"):
            assert get_donors(tar, x, edge_index) == set()
    assert get_donors(tar, x, edge_index, mask=torch.tensor([7, 9])) == {7, 9}


def test_extrapolate_takes_no_donors_from_validation_loss():
    x = torch.arange(float(NUM_NODES)).unsqueeze(1)
    train_index, val_index = torch.arange(6).split(3)
    tar = TAR()
    tar.extrapolate(x, EDGE_INDEX, 0.0)
    tar.loss(torch.ones(3), train_index)
    tar.loss(torch.ones(3), val_index)
    assert get_donors(tar, x, EDGE_INDEX) == {0, 1, 2}
    with torch.no_grad():
        tar.loss(torch.ones(3), val_index)
    assert get_donors(tar, x, EDGE_INDEX) == {0, 1, 2}


def test_extrapolate_with_all_donors_ignores_mask():
    x = torch.arange(float(NUM_NODES)).unsqueeze(1)
    assert len(get_donors(TAR(donors="all"), x, EDGE_INDEX, mask=torch.tensor([0]))) > 200


@pytest.mark.parametrize("graph_type", ["edge_index", "graph", "weighted_graph"])
def test_tar_loss_runs_flow_on_extrapolated_graph(graph_type):
    flow_options = {"steps": 4, "beta": 0.2, "step_size": 0.02}
    tar = PaperTAR(edge_drop=0.5, **flow_options)
    losses = torch.rand(200, requires_grad=True)
    edge_weight = torch.rand(NUM_EDGES) if graph_type == "weighted_graph" else torch.ones(NUM_EDGES)
    graph = {
        "edge_index": EDGE_INDEX,
        "graph": Graph(EDGE_INDEX, NUM_NODES),
        "weighted_graph": Graph(EDGE_INDEX, NUM_NODES, edge_weight),
    }[graph_type]

    _, extrapolated_graph = tar.extrapolate(X, graph)
    tar.loss(losses, MASK).backward()

    expected = geometric_reweight_reference(
        losses,
        EDGE_INDEX[:, tar.edge_mask],
        mask=MASK,
        edge_weight=edge_weight[tar.edge_mask],
        **flow_options,
    )
    assert type(extrapolated_graph) is type(graph)
    assert_close(losses.grad, expected)
    assert tar.effective_sample_size == pytest.approx(1 / float(expected.square().sum()), rel=1e-4)
    assert tar.largest_weight == pytest.approx(float(expected.max()), rel=1e-4)


@pytest.mark.parametrize("graph_was_passed", [False, True])
def test_tar_loss_ignores_weights_of_graph_that_owns_edge_index(graph_was_passed):
    graph = Graph(PATH_EDGE_INDEX, 4, torch.tensor([50.0, 0.0, 50.0]))
    losses = torch.arange(4.0)
    tar = TAR(feature_swap=0)
    if graph_was_passed:
        tar.extrapolate(X[:4], graph)
    tar.extrapolate(X[:4], graph.edge_index)
    assert_close(tar.loss(losses), geometric_reweight_reference(losses, PATH_EDGE_INDEX) @ losses)


@pytest.mark.parametrize(
    ("criterion", "target"),
    [
        (functional.cross_entropy, torch.arange(200) % 3),
        (functional.binary_cross_entropy_with_logits, torch.eye(200, 3)),
        (functional.mse_loss, torch.ones(200, 3)),
    ],
)
def test_tar_loss_without_augmentation_and_flow_is_mean(criterion, target):
    tar = TAR(feature_swap=0, steps=0)
    out = torch.randn(200, 3)
    x, edge_index = tar.extrapolate(X, EDGE_INDEX)
    assert x is X
    assert edge_index is EDGE_INDEX
    assert_close(tar.loss(criterion(out, target, reduction="none"), MASK), criterion(out, target))
    assert tar.effective_sample_size == pytest.approx(200, rel=1e-4)


def test_tar_loss_propagates_nan_only_from_labeled_nodes():
    tar = TAR()
    tar.extrapolate(X, EDGE_INDEX, 0.5)
    assert tar.loss(torch.ones(NUM_NODES).masked_fill(~MASK, torch.nan), MASK) == pytest.approx(1)
    assert tar.loss(torch.ones(NUM_NODES).masked_fill(MASK, torch.nan), MASK).isnan()


def test_tar_n_moves_mass_directly_between_labeled_nodes():
    tar = TAR(feature_swap=0, steps=1, beta=0, step_size=0.1, neighbours=1)
    tar.extrapolate(X[:4], PATH_EDGE_INDEX)
    for labeled_index in ([0, 3], [1, 3]):  # the second mask invalidates the cached graph
        mask = torch.zeros(4, dtype=torch.bool)
        mask[labeled_index] = True
        assert float(tar.loss(torch.tensor([0.0, 1.0]), mask)) == pytest.approx(0.55)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: TAR().loss(torch.ones(3)), RuntimeError, "call extrapolate"),
        (lambda: TAR().largest_weight, RuntimeError, "call loss"),
        (lambda: TAR(edge_drop=20), ValueError, r"edge_drop .*20\.0"),
        (lambda: TAR(donors="test"), InputError, "choose train or all"),
        (lambda: TAR().extrapolate(X, EDGE_INDEX, 1, mask=MASK[1:]), InputError, "400 rows"),
        (lambda: TAR().extrapolate(X, EDGE_INDEX, 1, mask=MASK.long()), InputError, "mask.bool"),
        (lambda: TAR(refresh=0), ValueError, "refresh .*0"),
        (lambda: TAR().extrapolate(X, EDGE_INDEX), InputError, "pass epoch / epochs"),
        (lambda: TAR().extrapolate(X, EDGE_INDEX, 7), ValueError, r"progress .*7\.0"),
        (lambda: TAR().extrapolate(X, {"edges": EDGE_INDEX}), TypeError, "pass its edge_index"),
    ],
)
def test_tar_invalid_use_raises(call, error, message):
    with pytest.raises(error, match=message):
        call()
