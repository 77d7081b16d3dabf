"""The trainer for node classification."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tar_ext import distributed
from tar_ext.datasets import NodeTask, get_communities
from tar_ext.errors import InputError
from tar_ext.experiments.adapter import EdgeIndexAdapter
from tar_ext.experiments.batches import generate_minibatches, make_full_batch
from tar_ext.experiments.inductive import get_time_slices
from tar_ext.experiments.node_statistics import group_nodes
from tar_ext.experiments.results import ScoreGroups
from tar_ext.experiments.settings import Settings
from tar_ext.experiments.trainer import Evaluation, SeedArtifacts, Trainer, compute_stability_scores
from tar_ext.graph.sampling import SubgraphLoader
from tar_ext.methods import Batch, Method
from tar_ext.metrics import METRICS, compute_balanced_accuracy, compute_worst_communities
from tar_ext.models import Backbone, ConvStack, Polynormer, predict_by_layers

SPLITS = ("train", "id_val", "id_test", "val", "test")


class NodeTrainer(Trainer[Batch]):
    """Trains a node classifier on the full graph or on sampled subgraphs.

    A checkpoint also has the `logits` [N, num_classes], and `node_losses` [N] and `weights` [N] if
    the method reweights nodes.

    Attributes:
        full_batch: the training graph, which in an inductive task lacks the later nodes. With a
            sampler it stays on the CPU.
        model: the module that is called as `model(x, graph)`, without a distributed wrapper.
    """

    def __init__(self, task: NodeTask, settings: Settings, seed: int, device: torch.device) -> None:
        super().__init__(settings, seed, device)
        self.task = task
        self._metric = METRICS[task.metric]
        self._split_indices = {
            split: task.data[f"{split}_mask"].nonzero().squeeze(1) for split in SPLITS
        }
        self._check_selection_split()

        sampler = settings.sampler
        self._time_slices = get_time_slices(task.data)
        self._slice_batches = [
            make_full_batch(
                task,
                device if sampler is None else torch.device("cpu"),
                allow_sparse=isinstance(settings.model, Backbone) and sampler is None,
                node_mask=time_slice.node_mask,
            )
            for time_slice in self._time_slices
        ]
        self.full_batch = self._slice_batches[0]
        self.num_envs = self.method.num_envs(self.full_batch)
        self.method.start(self.full_batch, sampled=sampler is not None)
        self._loader: SubgraphLoader | None = None
        if sampler is not None:
            self._loader = sampler.create_loader(
                self.full_batch.graph,
                self.full_batch.mask,
                seed,
                distributed.get_rank(),
                distributed.get_world_size(),
            )

        weighted = "edge_weight" in task.data
        if isinstance(settings.model, Backbone):
            module = settings.model.build(
                task.data.num_features, task.num_classes, self.num_envs, weighted
            )
            self.model = module.to(device)
        else:
            module = settings.model().to(device)
            self.model = EdgeIndexAdapter(module, weighted)
        first_batch = next(self.generate_batches(1), None)
        if first_batch is None:
            raise InputError(
                "no mini-batch of the first epoch contains a training node; increase batch_size"
            )
        if isinstance(self.model, EdgeIndexAdapter):
            with torch.no_grad():  # initializes the parameters of lazy layers
                self.model.eval()(first_batch.x, first_batch.graph)
        self.method.attach(self.model, first_batch)
        self._setup_model(module, self.model)

    def generate_batches(self, epoch: int) -> Iterator[Batch]:
        if self._loader is None:
            return iter([self.full_batch])
        return generate_minibatches(self.full_batch, self._loader, epoch, self.device)

    def compute_losses(self, batch: Batch, epoch: int, progress: float) -> Iterator[Tensor]:
        batch = replace(batch, epoch=epoch, progress=progress)
        return self.method.losses(self.training_model, batch)

    def evaluate(self) -> Evaluation:
        logits = torch.zeros(self.task.data.num_nodes, self.task.num_classes)
        for time_slice, batch in zip(self._time_slices, self._slice_batches, strict=True):
            model = self.method.for_evaluation(self.model, batch)
            slice_logits = self._predict_logits(model, batch)
            self._check_finite(slice_logits)
            slice_logits = self.method.postprocess_logits(slice_logits, batch)
            logits = time_slice.merge(logits, slice_logits)
        module = model.module if isinstance(model, EdgeIndexAdapter) else model
        checkpoint = {"model": module.state_dict(), "logits": logits}
        if self.method.weights is not None and self.method.node_losses is not None:
            checkpoint["node_losses"] = self._time_slices[0].expand(self.method.node_losses)
            checkpoint["weights"] = self._time_slices[0].expand(self.method.weights)
        return Evaluation(self._score_subsets(logits, self._split_indices), checkpoint)

    def compute_final_scores(self) -> ScoreGroups:
        data = self.task.data
        train_environments = group_nodes(data.env_id, data.train_mask, names=None)
        test_environment_scores = self._score_best_epoch(self._get_test_environments())
        scores = self._score_best_epoch(self._split_indices)
        scores |= self._compute_test_subgroup_scores()
        scores |= compute_stability_scores(test_environment_scores)
        weights = self.best_checkpoint.get("weights")
        if weights is not None:
            scores["effective_sample_size"] = 1 / float(weights.square().sum())
            scores["largest_weight"] = float(weights.max())
        return {
            "scores": scores,
            "train_environments": self._score_best_epoch(train_environments),
            "test_environments": test_environment_scores,
        }

    def create_artifacts(self) -> SeedArtifacts:
        postprocess_logits = type(self.method).postprocess_logits
        checkpoint = self.best_checkpoint | {
            "num_envs": self.num_envs,
            "weighted": "edge_weight" in self.task.data,
            "postprocessed": postprocess_logits is not Method.postprocess_logits,
            "class_names": [str(name) for name in self.task.class_names or ()],
        }
        return SeedArtifacts(checkpoint, tables={"nodes": self._create_node_table()})

    def check_test_split(self, allow_empty: bool) -> None:
        labels = self.task.data.y[self._split_indices["test"]]
        if allow_empty and len(labels) == 0:
            return
        if self._metric(torch.zeros(len(labels), self.task.num_classes), labels) is None:
            raise InputError(
                f"the test score is undefined: {self.task.metric} cannot be computed on "
                f"{len(labels)} test nodes of {len(labels.unique())} class(es); choose another "
                "split or metric"
            )

    def get_score_names(self) -> dict[str, list[str]]:
        splits = [
            split for split, nodes in self._split_indices.items() if len(nodes) or split == "test"
        ]
        return {"scores": splits, "test_environments": list(self._get_test_environments())}

    def _get_test_environments(self) -> dict[str, Tensor]:
        task = self.task
        if task.test_environments:
            return task.test_environments
        return group_nodes(task.data.domain_id, task.data.test_mask, task.domain_names)

    def _check_selection_split(self) -> None:
        split = self.settings.selection_split
        labels = self.task.data.y[self._split_indices[split]]
        if self._metric(torch.zeros(len(labels), self.task.num_classes), labels) is None:
            raise InputError(
                f"split {split!r} cannot select an epoch: {self.task.metric} is undefined on its "
                f"{len(labels)} nodes of {len(labels.unique())} classes"
            )

    def _predict_logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """Returns the logits [n, num_classes] of all nodes of `batch`, on the CPU."""
        x = batch.x
        graph = batch.graph
        if self._loader is not None and isinstance(model, ConvStack | Polynormer):
            return predict_by_layers(model, x, graph)
        with torch.no_grad():
            return model(x.to(self.device), graph.to(self.device)).cpu()

    def _score_subsets(self, logits: Tensor, subsets: dict[str, Tensor]) -> dict[str, float | None]:
        """Applies the metric to each subset of nodes, which is an index tensor or a mask."""
        y = self.task.data.y
        return {name: self._metric(logits[nodes], y[nodes]) for name, nodes in subsets.items()}

    def _score_best_epoch(self, subsets: dict[str, Tensor]) -> dict[str, float]:
        """Omits the subsets on which the metric is undefined."""
        scores = self._score_subsets(self.best_checkpoint["logits"], subsets)
        return {name: score for name, score in scores.items() if score is not None}

    def _compute_test_subgroup_scores(self) -> dict[str, float]:
        """Scores the test nodes by class and by community, omitting undefined scores."""
        nodes = self._split_indices["test"]
        logits = self.best_checkpoint["logits"][nodes]
        y = self.task.data.y[nodes]
        community_id = get_communities(self.task)[nodes]
        scores = {
            "balanced_accuracy": compute_balanced_accuracy(logits, y),
            "worst_communities": compute_worst_communities(logits, y, community_id),
        }
        return {name: score for name, score in scores.items() if score is not None}

    def _create_node_table(self) -> dict[str, Any]:
        task = self.task
        checkpoint = self.best_checkpoint
        class_names = task.class_names or [str(label) for label in range(task.num_classes)]
        # Without a shift, "id_val" equals "val" and "id_test" equals "test". The later name wins.
        split_names: list[str | None] = [None] * task.data.num_nodes
        for split, node_indices in self._split_indices.items():
            for node in node_indices.tolist():
                split_names[node] = split
        confidence, predictions = checkpoint["logits"].softmax(dim=1).max(dim=1)
        table = {
            "id": task.node_ids or range(task.data.num_nodes),
            "split": split_names,
            "label": [class_names[label] if label >= 0 else None for label in task.data.y.tolist()],
            "prediction": [class_names[label] for label in predictions.tolist()],
            "confidence": confidence,
        }
        if "weights" in checkpoint:
            table["loss"] = checkpoint["node_losses"].clamp(min=0)
            table["weight"] = checkpoint["weights"]
        return table
