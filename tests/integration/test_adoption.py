"""Compares the flow in typical PyG training loops with the reference implementation."""

import io

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch_geometric.loader import DataLoader
from torch_geometric.nn.models import GraphSAGE
from torch_geometric.transforms import ToSparseTensor

from tar_ext import Graph, geometric_reweight, geometric_reweight_reference
from tar_ext.datasets import load_benchmark
from tar_ext.methods import TAR, WholeGraphWeights

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

DATA = load_benchmark("cbas").data


def create_model():
    torch.manual_seed(0)
    return GraphSAGE(4, 16, 2, 4)


def compute_weighted_loss(model, data, reweight=geometric_reweight):
    mask = data.train_mask
    logits = model(data.x, data.edge_index)
    loss = functional.cross_entropy(logits[mask], data.y[mask], reduction="none")
    return (reweight(loss, data.edge_index, mask=mask, step_size=0.05) * loss).sum()


def compute_reference_loss(model, data):
    return compute_weighted_loss(model, data, geometric_reweight_reference)


def train_model(compute_loss, use_amp=False):
    """Returns the `state_dict` after 3 steps."""
    model = create_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu", enabled=use_amp)
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=use_amp):
            loss = compute_loss(model, DATA)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return model.state_dict()


def test_compiled_step_with_amp_matches_reference():
    actual = train_model(torch.compile(compute_weighted_loss, backend="aot_eager"), use_amp=True)
    assert_close(actual, train_model(compute_reference_loss, use_amp=True), atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore")
def test_lightning_trains_and_loads_module_with_graph(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, graph):
            super().__init__()
            self.save_hyperparameters()
            self.model = create_model()
            self.whole_graph_weights = WholeGraphWeights(graph, DATA.train_mask)

        def training_step(self, batch):
            return compute_weighted_loss(self.model, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=3, logger=False, default_root_dir=tmp_path
    )
    trainer.fit(Module(Graph(DATA)), DataLoader([DATA]))
    checkpoint_path = trainer.checkpoint_callback.best_model_path
    restored = Module.load_from_checkpoint(checkpoint_path, weights_only=True)
    assert_close(restored.model.state_dict(), train_model(compute_reference_loss))


def test_graph_moves_with_data_and_loads_with_weights_only(device):
    data = DATA.clone()
    data.graph = Graph(DATA)
    assert data.graph.to(device=device, non_blocking=True).device == device
    buffer = io.BytesIO()
    torch.save(data.to(device).graph, buffer)
    buffer.seek(0)
    restored = torch.load(buffer, weights_only=True)
    assert_close(restored.edge_index, DATA.edge_index.int().to(device))


def test_tar_accepts_adj_t():
    adj_t = ToSparseTensor()(DATA.clone()).adj_t
    loss = torch.rand(DATA.num_nodes)
    tar = TAR()
    _, graph = tar.extrapolate(DATA.x, adj_t, 0.5)
    assert graph is adj_t
    assert_close(tar.loss(loss), geometric_reweight_reference(loss, DATA) @ loss)


def test_tar_edge_drop_with_adj_t_raises():
    adj_t = ToSparseTensor()(DATA.clone()).adj_t
    with pytest.raises(TypeError, match="sparse matrix; pass its edge_index"):
        TAR(edge_drop=0.2).extrapolate(DATA.x, adj_t, 0.5)
