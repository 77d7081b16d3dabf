"""Jobs of two `torchrun` processes that communicate over the loopback interface."""

import json
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from sample_graphs import power_law
from tar_ext import geometric_reweight
from tar_ext.distributed import SharedBatch
from tar_ext.methods import StableLearning, WholeGraphWeights, biased_selection
from tar_ext.methods.hooks import forward_with_hidden
from tar_ext.models import GAT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's interface name 'lo'")

ROOT = Path(__file__).parents[2]
TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
)
LOOPBACK_ENV = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}

EDGE_INDEX, NUM_NODES = power_law(60, 400)
TRAIN_INDEX = torch.randperm(NUM_NODES, generator=torch.Generator().manual_seed(0))[:40]
SHARDS = {
    "even": (TRAIN_INDEX[:20], TRAIN_INDEX[20:]),
    "uneven": (TRAIN_INDEX[:3], TRAIN_INDEX[3:]),
    "one_empty": (TRAIN_INDEX, TRAIN_INDEX[:0]),
    "overlapping": (TRAIN_INDEX[:30], torch.cat([TRAIN_INDEX[10:], TRAIN_INDEX[:1].repeat(2)])),
}

# Runs the command with a checkpoint after every epoch, and writes each rank's process ID.
CHECKPOINTING_SCRIPT = """
import os, pathlib, sys
from tar_ext.experiments import runs
runs.CHECKPOINT_SECONDS = 0
pathlib.Path(f"{sys.argv[0]}.{os.environ['RANK']}").write_text(str(os.getpid()))
import tar_ext.__main__
"""


def train_and_record_gradients(local_n_id, is_distributed):
    """Trains with the flow, `WholeGraphWeights`, a hidden-state penalty and stable learning.

    Returns:
        The gradients of each step, followed by the final `state_dict`.
    """
    torch.manual_seed(0)
    x = torch.randn(NUM_NODES, 5, dtype=torch.float64)
    y = torch.arange(NUM_NODES) % 3
    module = GAT(5, 3, hidden=8, layers=2, heads=2, dropout=0, num_envs=4).double()
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    if is_distributed:
        model = DistributedDataParallel(module, find_unused_parameters=True)
        shared_batch = SharedBatch(local_n_id)
        n_id = shared_batch.n_id
        gather = shared_batch.gather
    else:
        model = module
        n_id = local_n_id
        gather = torch.nn.Identity()
    mask = torch.zeros(NUM_NODES, dtype=torch.bool).index_fill(0, n_id, True)

    def compute_node_losses(env=0):
        logits = model(x, EDGE_INDEX, env=env)[local_n_id]
        return gather(functional.cross_entropy(logits, y[local_n_id], reduction="none"))

    def generate_losses():
        loss = compute_node_losses()
        yield geometric_reweight(loss, EDGE_INDEX, mask=n_id, num_nodes=NUM_NODES) @ loss
        whole_graph_weights = WholeGraphWeights(EDGE_INDEX, mask, refresh=1)
        for _ in range(2):
            loss = compute_node_losses()
            yield whole_graph_weights(loss, n_id).double() @ loss
        logits, hidden, _ = forward_with_hidden(model, x, EDGE_INDEX)
        yield gather(logits[local_n_id]).var() + gather(hidden[local_n_id]).var()
        env_masks = biased_selection(y > 0, [0.2, 0.5, 0.8], mask)
        reweight = partial(geometric_reweight, graph=EDGE_INDEX)
        for _ in range(2):
            yield from StableLearning(model).updates(compute_node_losses, mask, env_masks, reweight)

    gradients = []
    for loss in generate_losses():
        optimizer.zero_grad()
        loss.backward()
        gradients.append(
            {
                name: parameter.grad.clone()
                for name, parameter in module.named_parameters()
                if parameter.grad is not None
            }
        )
        optimizer.step()
    return [*gradients, module.state_dict()]


def run_rank(output_directory):
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    results = {
        name: train_and_record_gradients(shards[rank], is_distributed=True)
        for name, shards in SHARDS.items()
    }
    torch.save(results, Path(output_directory, f"{rank}.pt"))
    torch.distributed.destroy_process_group()


def test_ddp_gradients_match_single_process(run_python, tmp_path):
    run_python(*TORCHRUN, __file__, tmp_path, PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}", **LOOPBACK_ENV)
    expected = train_and_record_gradients(TRAIN_INDEX.sort().values, is_distributed=False)
    assert len(expected) == 11
    for rank in range(2):
        actual = torch.load(tmp_path / f"{rank}.pt", weights_only=True)
        assert_close(actual, dict.fromkeys(SHARDS, expected))


@pytest.mark.requires_pyg_layers
def test_ddp_example_learns(run_python):
    output = run_python(*TORCHRUN, ROOT / "examples/minibatch_ddp.py", **LOOPBACK_ENV).stdout
    assert float(output.split()[-1]) > 0.6


def test_torchrun_job_compiles_once_and_resumes_after_killed_rank(run_python, tmp_path):
    script = tmp_path / "checkpoint_every_epoch.py"
    script.write_text(CHECKPOINTING_SCRIPT)
    command = "train --dataset cbas --method stable+tar --sampler walks --batch-size 60 --batches 4"
    arguments = (*command.split(), "--hidden=8", "--layers=2", "--epochs=12", "--json", "--out")
    killed_directory = tmp_path / "killed"
    checkpoint_path = killed_directory / "seed-0/progress.pt"
    # The last -O flag applies. All three jobs load the same unoptimized library.
    compiler = tmp_path / "unoptimized-g++"
    compiler.write_text(f'#!/bin/sh\nexec {os.environ.get("CXX", "c++")} "$@" -O0\n')
    compiler.chmod(0o755)
    environment = LOOPBACK_ENV | {"TAR_EXT_CACHE": tmp_path / "empty_cache", "CXX": compiler}

    job = run_python(*TORCHRUN, script, *arguments, killed_directory, wait=False, **environment)
    while not checkpoint_path.exists():
        assert job.poll() is None, job.stderr.read()
        time.sleep(0.01)
    os.kill(int(Path(f"{script}.1").read_text()), signal.SIGKILL)
    _, stderr = job.communicate(timeout=120)  # the timeout of a collective is 30 minutes
    assert job.returncode != 0
    assert stderr.count("compiling the CPU kernels") == 1
    assert not (killed_directory / "results.json").exists()
    history = torch.load(checkpoint_path, weights_only=True)["history"]

    def run_job(directory):
        process = run_python(*TORCHRUN, "-m", "tar_ext", *arguments, directory, **environment)
        return json.loads(process.stdout)

    resumed = run_job(killed_directory)
    uninterrupted = run_job(tmp_path / "uninterrupted")
    (seed,) = resumed["seeds"]
    assert seed["processes"] == resumed["processes"] == 2
    assert seed["history"]["seconds"][: len(history)] == [epoch["seconds"] for epoch in history]
    assert seed["history"]["loss"] == uninterrupted["seeds"][0]["history"]["loss"]
    assert resumed["summary"] == uninterrupted["summary"]


if __name__ == "__main__":
    run_rank(sys.argv[1])
