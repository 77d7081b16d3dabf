"""TAR on mini-batches in a custom training loop, in one process or with DDP.

python examples/minibatch_ddp.py
torchrun --nproc-per-node 2 examples/minibatch_ddp.py
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.loader import RandomNodeLoader
from torch_geometric.nn.models import GraphSAGE

from tar_ext.datasets import load_benchmark
from tar_ext.distributed import SharedBatch
from tar_ext.methods import WholeGraphWeights

NUM_EPOCHS = 60

is_distributed = "RANK" in os.environ
rank = int(os.environ.get("RANK", 0))
use_cuda = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if use_cuda else "cpu")
task = load_benchmark("cbas", "concept")
data = task.data
data.n_id = torch.arange(data.num_nodes)

torch.manual_seed(rank)  # Each process samples different batches, and the same number of them.
module = GraphSAGE(
    data.num_features, hidden_channels=32, num_layers=2, out_channels=task.num_classes
).to(device)
model = module
if is_distributed:
    if use_cuda:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if use_cuda else "gloo")
    model = DistributedDataParallel(module)
optimizer = torch.optim.Adam(module.parameters(), lr=0.01)
reweighter = WholeGraphWeights(data.edge_index, data.train_mask)  # new

for _ in range(NUM_EPOCHS):
    for batch in RandomNodeLoader(data, num_parts=2, shuffle=True):
        batch = batch.to(device)
        mask = batch.train_mask
        out = model(batch.x, batch.edge_index)
        loss = F.cross_entropy(out[mask], batch.y[mask], reduction="none")
        shared_batch = SharedBatch(batch.n_id[mask])  # new, for DDP
        loss = shared_batch.gather(loss)  # new, for DDP
        weights = reweighter(loss, shared_batch.n_id)  # new
        optimizer.zero_grad()
        (weights * loss).sum().backward()  # was: loss.mean().backward()
        optimizer.step()

if rank == 0:
    predictions = module(data.x.to(device), data.edge_index.to(device)).argmax(dim=1).cpu()
    is_correct = predictions == data.y
    print(f"accuracy {is_correct[data.id_test_mask].float().mean():.3f}")
if is_distributed:
    dist.destroy_process_group()
