import pytest
import torch
import torch_geometric.nn
from torch import nn
from torch.testing import assert_close

from sample_graphs import power_law
from tar_ext.errors import InputError
from tar_ext.methods.hooks import forward_with_hidden
from tar_ext.models import GCN, MODELS, Backbone

EDGE_INDEX, NUM_NODES = power_law(30, 100)
X = torch.randn(NUM_NODES, 5, generator=torch.Generator().manual_seed(0))


class UserModule(nn.Module):
    """A module without `return_hidden`, for which `forward_with_hidden` uses hooks."""

    def __init__(self, backbone, head):
        super().__init__()
        self.backbone = backbone
        self.head = head

    def forward(self, x, graph):
        return self.head(self.backbone(x, graph))


class Projection(nn.Linear):
    """A linear layer whose class name does not end with "Linear"."""


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("classifier", [True, False])
def test_return_hidden_matches_hook(name, classifier):
    model = Backbone(name, hidden=8, layers=2, heads=2, classifier=classifier).build(5, 3).eval()
    if name == "polynormer":  # it ignores classifier, so cover both training phases instead
        model.set_progress(float(classifier))
    actual = forward_with_hidden(model, X, EDGE_INDEX)
    assert actual.hidden.shape == (NUM_NODES, 8)
    assert_close(actual, forward_with_hidden(UserModule(model, nn.Identity()), X, EDGE_INDEX))


def test_return_hidden_with_fewer_hidden_channels_than_classes():
    # Such a convolution aggregates first, and never calls its linear module.
    model = GCN(5, 7, hidden=4, layers=2, classifier=False).eval()
    output = forward_with_hidden(model, X, EDGE_INDEX)
    assert_close(output.hidden, model.norms[0](model.convs[0](X, EDGE_INDEX)).relu())
    assert output.output_weight is model.convs[1].lin.weight


@pytest.mark.parametrize("linear_class", [nn.Linear, torch_geometric.nn.Linear, Projection])
def test_hook_records_last_linear_layer(linear_class):
    model = UserModule(GCN(5, 4, hidden=8).eval(), linear_class(4, 3))
    output = forward_with_hidden(model, X, EDGE_INDEX)
    assert_close(output.hidden, model.backbone(X, EDGE_INDEX))
    assert output.output_weight is model.head.weight


@pytest.mark.parametrize(
    "create_model",
    [
        lambda: GCN(5, 3, layers=1, classifier=False),
        lambda: UserModule(lambda x, graph: x, nn.Linear(5, 3)),
        lambda: UserModule(lambda x, graph: x, nn.Identity()),
    ],
    ids=["backbone", "linear_on_features", "no_linear"],
)
def test_forward_with_hidden_without_hidden_states_raises(create_model):
    with pytest.raises(InputError, match="Linear on hidden states"):
        forward_with_hidden(create_model(), X, EDGE_INDEX)
