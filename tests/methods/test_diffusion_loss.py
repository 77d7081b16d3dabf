"""`DiffusionLoss` against its equations, in its corner cases, and in training loops."""

import copy
import io

import pytest
import torch
from torch import distributed, multiprocessing, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from tar_ext import DiffusionLoss, Graph
from tar_ext.methods.diffusion.homophily import estimate_homophily

NUM_NODES = 300
NUM_CLASSES = 3


def create_problem(homophily=0.95, seed=0):
    """A block model with weak features. The last 10 nodes are isolated."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(NUM_NODES) % NUM_CLASSES
    src = torch.randint(NUM_NODES - 10, (1200,), generator=generator)
    is_homophilous = torch.rand(1200, generator=generator) < homophily
    dst_class = torch.where(is_homophilous, y[src], (y[src] + 1) % NUM_CLASSES)
    dst = NUM_CLASSES * torch.randint(96, (1200,), generator=generator) + dst_class
    mask = torch.rand(NUM_NODES, generator=generator) < 0.3
    logits = functional.one_hot(y) + torch.randn(NUM_NODES, NUM_CLASSES, generator=generator)
    return torch.stack([src, dst]), y, mask, logits


def warm_up(criterion, logits, steps=26):
    for step in range(steps):
        criterion(logits * (1 + step / 10))
    return criterion


@pytest.mark.parametrize("class_weight", [None, torch.tensor([1.0, 0.0, 5.0])])
def test_loss_without_parts_equals_cross_entropy(class_weight):
    edge_index, y, mask, logits = create_problem()
    criterion = DiffusionLoss(
        edge_index, y, mask, weight=class_weight, coverage=0, ascent_rate=0, target_weight=0
    )
    expected = functional.cross_entropy(logits[mask], y[mask], weight=class_weight)
    torch.testing.assert_close(warm_up(criterion, logits)(logits), expected)


@pytest.mark.parametrize("class_weight", [None, torch.tensor([1.0, 2.0, 5.0])])
def test_loss_and_gradient_match_documented_equations(class_weight, backend, device):
    edge_index, y, mask, logits = create_problem()
    criterion = DiffusionLoss(edge_index, y, mask, weight=class_weight, coverage=0, ascent_rate=0)
    warm_up(criterion.to(device), logits.to(device))

    adjacency = torch.eye(NUM_NODES)
    adjacency[edge_index[0], edge_index[1]] = 1
    adjacency[edge_index[1], edge_index[0]] = 1
    initial = sum(0.9 ** (25 - t) * (logits * (1 + t / 10)).softmax(1) for t in range(26))
    initial = functional.normalize(initial, p=1)
    initial[mask] = functional.one_hot(y[mask]).float()
    diffused = initial
    for _ in range(4):
        diffused = 0.7 * functional.normalize(adjacency, p=1) @ diffused + 0.3 * initial
    targets = diffused[~mask] ** 2
    for _ in range(5):
        targets = functional.normalize(targets, p=1)
        targets = targets * diffused[~mask].sum(0) / targets.sum(0)
    targets = functional.normalize(targets, p=1)
    logits.requires_grad_()
    scale = 1 if class_weight is None else class_weight[y[mask]].mean()
    unlabeled = functional.cross_entropy(logits[~mask], targets, weight=class_weight) / scale
    labeled = functional.cross_entropy(logits[mask], y[mask], weight=class_weight)
    expected = labeled + (27 - 20) / 60 * unlabeled

    actual = criterion(logits.to(device)).cpu()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits)
    )


def test_labels_outside_mask_have_no_effect():
    edge_index, y, mask, logits = create_problem()
    expected = warm_up(DiffusionLoss(edge_index, y, mask), logits)(logits)
    for replacement in (-1, 0, 10**12):
        criterion = DiffusionLoss(edge_index, y.masked_fill(~mask, replacement)[:, None], mask)
        assert torch.equal(warm_up(criterion, logits)(logits), expected)


@pytest.mark.parametrize(("homophily", "expected"), [(0.95, 1), (0.33, 0), (0.0, 0)])
def test_targets_are_gated_by_homophily(homophily, expected):
    edge_index, y, mask, _ = create_problem(homophily)
    assert DiffusionLoss(edge_index, y, mask).target_loss.gated_weight == expected


def test_homophily_is_not_hidden_by_one_homophilous_class():
    clique = torch.combinations(torch.arange(200)).t()
    pairs = torch.arange(200, 500).view(-1, 2).t()
    labels = torch.cat([torch.zeros(200, dtype=torch.long), torch.arange(300) % 2 + 1])
    graph = Graph(torch.cat([clique, pairs], dim=1), 500)
    assert estimate_homophily(graph, torch.arange(500), labels) < 0


@pytest.mark.parametrize("case", ["one_label", "one_class", "all_labeled", "no_edges"])
def test_targets_are_disabled_without_evidence_or_unlabeled_nodes(case):
    edge_index, y, mask, logits = create_problem()
    mask = {
        "one_label": torch.arange(NUM_NODES) == 4,
        "one_class": y == 1,
        "all_labeled": torch.ones_like(mask),
        "no_edges": mask,
    }[case]
    if case == "no_edges":
        edge_index = edge_index[:, :0]
    criterion = warm_up(DiffusionLoss(edge_index, y, mask), logits)
    actual = criterion(logits)
    expected = criterion.reweighter.weights @ functional.cross_entropy(logits, y, reduction="none")
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_logits_do_not_corrupt_state(value):
    edge_index, y, mask, logits = create_problem()
    clean = DiffusionLoss(edge_index, y, mask, ascent_rate=0)
    interrupted = DiffusionLoss(edge_index, y, mask, ascent_rate=0)
    for step in range(1, 32):
        expected = clean(logits)
        actual = interrupted(torch.full_like(logits, value) if step in (1, 26) else logits)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("n_id", [None, torch.arange(NUM_NODES)], ids=["full", "minibatch"])
def test_logits_of_minus_infinity_exclude_classes(n_id):
    edge_index, y, mask, logits = create_problem()
    is_excluded = functional.one_hot((y + 1) % NUM_CLASSES).bool()
    logits = logits.masked_fill(is_excluded, -torch.inf)
    criterion = DiffusionLoss(edge_index, y, mask, coverage=0, ascent_rate=0)
    warm_up(criterion, logits).eval()
    targets = criterion.target_loss.targets
    assert targets[is_excluded].any()

    logits.requires_grad_()
    log_probabilities = logits.log_softmax(dim=1).masked_fill(is_excluded, 0)
    unlabeled = -(targets * log_probabilities).sum() / (~mask).sum()
    expected = functional.cross_entropy(logits[mask], y[mask]) + (26 - 20) / 60 * unlabeled
    actual = criterion(logits, n_id=n_id)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits)
    )


def test_learnable_edge_weight_is_copied():
    edge_index, y, mask, logits = create_problem()
    edge_weight = nn.Parameter(torch.ones(edge_index.shape[1]))
    criterion = DiffusionLoss(Graph(edge_index, NUM_NODES, edge_weight), y, mask)
    edge_weight.data[::2] = -1
    expected = warm_up(DiffusionLoss(edge_index, y, mask), logits)(logits)
    torch.testing.assert_close(warm_up(criterion, logits)(logits), expected)


def test_single_logit_and_unseen_classes_are_accepted():
    edge_index, y, mask, logits = create_problem()
    criterion = DiffusionLoss(edge_index, y, mask & (y < 2))
    padded = functional.pad(logits[:, :1], (1, 0))
    criterion = warm_up(criterion, padded).eval()
    expected = criterion(padded)
    torch.testing.assert_close(criterion(logits[:, 0]), expected)
    torch.testing.assert_close(criterion(functional.pad(padded, (0, 2), value=-1e4)), expected)


def test_state_dict_resumes_exactly():
    edge_index, y, mask, logits = create_problem()
    original = warm_up(DiffusionLoss(edge_index, y, mask), logits, steps=28)
    checkpoint = io.BytesIO()
    torch.save(original.state_dict(), checkpoint)
    checkpoint.seek(0)
    resumed = DiffusionLoss(edge_index, y, mask)
    resumed.load_state_dict(torch.load(checkpoint, weights_only=True))
    for step in range(6):
        assert torch.equal(resumed(logits.roll(step, 0)), original(logits.roll(step, 0)))


def test_two_calls_share_one_backward_pass_across_refresh():
    edge_index, y, mask, logits = create_problem()
    joint = warm_up(DiffusionLoss(edge_index, y, mask), logits, steps=29)
    separate = copy.deepcopy(joint)
    logits.requires_grad_()
    (actual,) = torch.autograd.grad(joint(logits) + joint(logits), logits)
    expected = sum(torch.autograd.grad(separate(logits), logits)[0] for _ in range(2))
    torch.testing.assert_close(actual, expected)


def test_autocast_computes_in_float32(device):
    edge_index, y, mask, logits = create_problem()
    logits = logits.to(device).bfloat16()
    plain = DiffusionLoss(edge_index, y, mask).to(device)
    mixed = copy.deepcopy(plain)
    for _ in range(27):
        expected = plain(logits.float())
        with torch.autocast(device.type, torch.bfloat16):
            actual = mixed(logits)
    torch.testing.assert_close(actual, expected)


def test_compile_matches_eager_in_one_graph(device):
    edge_index, y, mask, logits = create_problem()
    logits = logits.to(device).requires_grad_()
    eager = DiffusionLoss(edge_index, y, mask).to(device)
    compiled = torch.compile(copy.deepcopy(eager), backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for step in range(28):
            expected = eager(logits * (1 + step))
            actual = compiled(logits * (1 + step))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits)
    )


@pytest.mark.gpu
def test_steps_make_no_host_synchronization():
    edge_index, y, mask, logits = (tensor.cuda() for tensor in create_problem())
    n_id = torch.arange(100, device="cuda")
    criterion = warm_up(DiffusionLoss(edge_index, y, mask), logits.requires_grad_())
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(10):
            loss = criterion(logits) + criterion(logits[:100], n_id=n_id)
            loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def test_minibatch_of_all_nodes_equals_full_batch():
    edge_index, y, mask, logits = create_problem()
    full = DiffusionLoss(edge_index, y, mask, ascent_rate=0)
    batched = copy.deepcopy(full)
    n_id = torch.randperm(NUM_NODES, generator=torch.Generator().manual_seed(0))
    for step in range(32):
        torch.testing.assert_close(batched(logits[n_id] * step, n_id=n_id), full(logits * step))


def test_minibatch_without_training_nodes_has_zero_gradient_at_large_loss_scale():
    edge_index, y, mask, logits = create_problem()
    n_id = (~mask).nonzero().squeeze(1)
    logits = logits[n_id].requires_grad_()
    (DiffusionLoss(edge_index, y, mask)(logits, n_id=n_id) * 2.0**40).backward()
    assert not logits.grad.any()


def test_minibatch_records_every_row_of_repeated_node():
    edge_index, y, mask, logits = create_problem()
    criterion = DiffusionLoss(edge_index, y, mask)
    criterion(logits[:3], n_id=torch.tensor([7, 8, 7]))
    expected = logits[[0, 2]].softmax(dim=1).sum(dim=0)
    torch.testing.assert_close(criterion.target_loss.prediction_sum[7], expected)


@pytest.mark.parametrize("node", [-1, NUM_NODES])
def test_minibatch_node_outside_graph_raises(node):
    edge_index, y, mask, logits = create_problem()
    with pytest.raises(IndexError, match=f"n_id contains node {node}"):
        DiffusionLoss(edge_index, y, mask)(logits[:1], n_id=torch.tensor([node]))


@pytest.mark.parametrize("n_id", [None, torch.arange(NUM_NODES)], ids=["full", "minibatch"])
def test_step_during_cuda_graph_capture_raises(n_id, monkeypatch):
    edge_index, y, mask, logits = create_problem()
    criterion = DiffusionLoss(edge_index, y, mask, target_weight=1 if n_id is None else 0)
    monkeypatch.setattr("tar_ext.checks.is_capturing_cuda_graph", lambda device: True)
    with pytest.raises(RuntimeError, match="outside the capture"):
        criterion(logits, n_id=n_id)


@pytest.mark.parametrize("batch_count", [1, 4])
def test_targets_denoise_unlabeled_nodes(batch_count):
    edge_index, y, mask, logits = create_problem()
    criterion = DiffusionLoss(edge_index, y, mask)
    free_logits = nn.Parameter(logits.clone())
    optimizer = torch.optim.Adam([free_logits], lr=0.1)
    for _ in range(100):
        for n_id in torch.arange(NUM_NODES).tensor_split(batch_count):
            optimizer.zero_grad()
            criterion(free_logits[n_id], n_id=n_id).backward()
            optimizer.step()
    assert (logits.argmax(1) == y)[~mask].float().mean() < 0.7
    assert (free_logits.argmax(1) == y)[~mask].float().mean() > 0.9


def train_linear_model(rank, world_size, directory):
    if world_size > 1:
        store = distributed.FileStore(str(directory / "store"), world_size)
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    torch.manual_seed(0)
    edge_index, y, mask, x = create_problem()
    linear = nn.Linear(NUM_CLASSES, NUM_CLASSES)
    model = DistributedDataParallel(linear) if world_size > 1 else linear
    criterion = DiffusionLoss(edge_index, y, mask, refresh=2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(30):
        n_id = torch.randperm(NUM_NODES)[:101][rank::world_size]
        optimizer.zero_grad()
        criterion(model(x[n_id]), n_id=n_id).backward()
        optimizer.step()
    torch.save([linear.state_dict(), criterion.state_dict()], directory / f"{rank}-{world_size}.pt")
    if world_size > 1:
        distributed.destroy_process_group()


def test_ddp_equals_one_process_on_union_of_batches(tmp_path):
    train_linear_model(0, 1, tmp_path)
    multiprocessing.spawn(train_linear_model, args=(2, tmp_path), nprocs=2)
    expected = torch.load(tmp_path / "0-1.pt", weights_only=True)
    for rank in range(2):
        actual = torch.load(tmp_path / f"{rank}-2.pt", weights_only=True)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_lightning_trains_validates_and_checkpoints(tmp_path):
    lightning = pytest.importorskip("lightning")
    edge_index, y, mask, x = create_problem()

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(NUM_CLASSES, NUM_CLASSES)
            self.criterion = DiffusionLoss(edge_index, y, mask)

        def training_step(self, batch):
            return self.criterion(self.linear(batch))

        def validation_step(self, batch):
            self.criterion(self.linear(batch))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    module = Classifier()
    trainer = lightning.Trainer(
        max_epochs=1, accelerator="cpu", precision="bf16-mixed", barebones=True
    )
    loader = torch.utils.data.DataLoader([x] * 25, batch_size=None)
    trainer.fit(module, loader, loader)
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    restored = Classifier.load_from_checkpoint(tmp_path / "model.ckpt", weights_only=True)
    assert int(restored.criterion.target_loss.step) == 25
    assert torch.equal(restored.criterion.eval()(x), module.criterion.eval()(x))


def test_invalid_arguments_raise():
    edge_index, y, mask, logits = create_problem()
    criterion = DiffusionLoss(edge_index, y, mask)
    for call, message in [
        (lambda: criterion(logits[mask]), "one row per node of the graph"),
        (lambda: criterion(logits[:, :2]), "y contains the class 2"),
        (lambda: DiffusionLoss(edge_index, y.float(), mask), "use DiffusionReweighter"),
        (lambda: DiffusionLoss(edge_index, y[mask], mask), "one integer class per node"),
        (lambda: DiffusionLoss(edge_index, y - 1, mask), "a label in mask is -1"),
        (lambda: DiffusionLoss(edge_index, y, mask, weight=torch.ones(2)), "one value per class"),
        (lambda: DiffusionLoss(edge_index, y, mask, weight=-torch.ones(3)), "negative"),
        (lambda: DiffusionLoss(edge_index, y, mask, weight=torch.zeros(3)), "0 for every class"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
