import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch_geometric.nn.models import LightGCN as PygLightGCN

from tar_ext.errors import InputError
from tar_ext.models import NGCF, LightGCN, RecommenderBackbone, StableRecommender
from tar_ext.testing import generate_interactions, measure_peak_bytes

NUM_USERS = 12
NUM_ITEMS = 17
NUM_NODES = NUM_USERS + NUM_ITEMS
INTERACTIONS = generate_interactions(NUM_USERS, NUM_ITEMS, 60)
TRIPLES = torch.stack([INTERACTIONS[0, :20], INTERACTIONS[1, :20], INTERACTIONS[1, 20:40]])
ADJACENCY = torch.zeros(NUM_NODES, NUM_NODES, dtype=torch.float64)
ADJACENCY[INTERACTIONS[0], INTERACTIONS[1] + NUM_USERS] = 1
ADJACENCY[INTERACTIONS[1] + NUM_USERS, INTERACTIONS[0]] = 1


def create_model(model_class, **options):
    torch.manual_seed(0)
    model = model_class(INTERACTIONS, NUM_USERS, NUM_ITEMS, hidden=6, penalty=0.1, **options)
    return model.double().eval()


def assert_bpr_losses_and_gradients(model, vectors, penalized_vectors, env=0):
    nodes = TRIPLES + torch.tensor([[0], [NUM_USERS], [NUM_USERS]])
    user, positive, negative = vectors[nodes]
    expected = -functional.logsigmoid((user * positive).sum(1) - (user * negative).sum(1))
    expected = expected + model.penalty / 2 * penalized_vectors[nodes].square().sum(dim=(0, 2))
    actual = model(TRIPLES, env=env)
    assert_close(actual, expected)
    parameters = list(model.parameters())
    assert_close(
        torch.autograd.grad(actual.sum(), parameters, materialize_grads=True),
        torch.autograd.grad(expected.sum(), parameters, materialize_grads=True),
    )


def test_lightgcn_matches_pyg(backend):
    model = create_model(LightGCN)
    pyg_model = PygLightGCN(NUM_NODES, 6, 3, alpha=torch.full((4,), 0.25).double())
    pyg_model.embedding.weight = model.embedding
    edge_index = ADJACENCY.nonzero().t()
    expected = pyg_model.get_embedding(edge_index, torch.ones(edge_index.shape[1]).double())
    assert_close(torch.cat(model.vectors()), expected)
    assert_bpr_losses_and_gradients(model, expected, model.embedding)


def test_ngcf_matches_dense_equations(backend):
    model = create_model(NGCF)
    mean_matrix = functional.normalize(ADJACENCY + torch.eye(NUM_NODES), p=1, dim=1)
    x = model.embedding
    outputs = [x]
    for sum_linear, product_linear in zip(model.of_sum, model.of_product, strict=True):
        mean = mean_matrix @ x
        x = functional.leaky_relu(sum_linear(mean) + product_linear(mean * x), 0.2)
        outputs.append(functional.normalize(x, dim=1))
    expected = torch.cat(outputs, dim=1)
    assert_bpr_losses_and_gradients(model, expected, expected)


@pytest.mark.parametrize("env", [0, 2])
def test_stable_recommender_matches_per_edge_loop(backend, env):
    model = create_model(StableRecommender, num_envs=3)
    att = torch.cat([model.importance.att, model.importance.env_att])[env].t().flatten()
    degree = ADJACENCY.sum(1)
    x = model.embedding
    outputs = [x]
    for sum_linear, product_linear in zip(model.of_sum, model.of_product, strict=True):
        sums = list(sum_linear(x))
        for user, item in zip(INTERACTIONS[0], INTERACTIONS[1] + NUM_USERS, strict=True):
            alpha = (att @ torch.cat([model.embedding[user], model.embedding[item]])).sigmoid()
            for dst, src in ((user, item), (item, user)):
                message = sum_linear(x[src]) + product_linear(x[src] * x[dst])
                sums[dst] = sums[dst] + alpha / (degree[dst] * degree[src]).sqrt() * message
        x = functional.leaky_relu(torch.stack(sums), 0.2)
        outputs.append(functional.normalize(x, dim=1))
    expected = torch.cat(outputs, dim=1)
    assert_bpr_losses_and_gradients(model, expected, expected, env=env)


def test_stable_recommender_allocates_no_per_interaction_features():
    interactions = generate_interactions(300, 300, 30_000)
    model = StableRecommender(interactions, 300, 300, hidden=64)
    triples = interactions[[0, 1, 1], :64]

    def run_forward_backward():
        model(triples).sum().backward()

    run_forward_backward()
    assert measure_peak_bytes(run_forward_backward, triples.device) < 30_000 * 64 * 4


def test_load_state_dict_replaces_cached_graph():
    model = LightGCN(INTERACTIONS[:, :30], NUM_USERS, NUM_ITEMS)
    other_model = LightGCN(INTERACTIONS[:, 30:], NUM_USERS, NUM_ITEMS)
    model.vectors()
    model.load_state_dict(other_model.state_dict())
    assert_close(model.vectors(), other_model.vectors())


def test_recommender_backbone_unknown_name_raises():
    with pytest.raises(InputError, match=r"'gcn'.*lightgcn, ngcf, stable"):
        RecommenderBackbone("gcn")


@pytest.mark.parametrize("name", ["lightgcn", "ngcf"])
def test_recommender_backbone_environments_without_attention_raises(name):
    with pytest.raises(InputError, match="choose the model stable"):
        RecommenderBackbone(name).build(INTERACTIONS, NUM_USERS, NUM_ITEMS, num_envs=4)
