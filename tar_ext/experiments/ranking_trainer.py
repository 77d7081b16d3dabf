"""The trainer for recommendation."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tar_ext.datasets import InteractionTask
from tar_ext.datasets.task import TEST, TRAIN, VALIDATION
from tar_ext.errors import InputError
from tar_ext.experiments.results import ScoreGroups
from tar_ext.experiments.settings import RankingSettings
from tar_ext.experiments.trainer import Evaluation, SeedArtifacts, Trainer, compute_stability_scores
from tar_ext.ranking import recall_and_ndcg, top_items, triple_sampler
from tar_ext.recommender import Recommendations, TripleBatch, create_objective, sample_epoch_batches

# The rows of the result of `recall_and_ndcg`, and the prefix of each metric's score names.
_RECALL_ROW = 0
_NDCG_ROW = 1
_SCORE_PREFIXES = {_RECALL_ROW: "", _NDCG_ROW: "ndcg_"}


class RankingTrainer(Trainer[TripleBatch]):
    """Trains a recommender. Recall@K on the validation interactions selects the epoch."""

    settings: RankingSettings

    def __init__(
        self, task: InteractionTask, settings: RankingSettings, seed: int, device: torch.device
    ) -> None:
        super().__init__(settings, seed, device)
        self.task = task
        self._interactions = task.interactions.to(device)
        self._interaction_splits = task.split.to(device)
        train_interactions = self._interactions[:, self._interaction_splits == TRAIN]
        train_user_mask = task.train_user_mask.to(device)

        self._objective = create_objective(self.method, task.group.to(device), train_user_mask)
        self._sample_triples = triple_sampler(
            train_interactions, task.num_items, train_user_mask.nonzero().squeeze(1)
        )
        self._triples_per_epoch = int(train_user_mask[train_interactions[0]].sum())
        self.model = settings.model.build(
            train_interactions.cpu(), task.num_users, task.num_items, self._objective.num_envs
        ).to(device)
        self._setup_model(self.model, self.model)

    def generate_batches(self, epoch: int) -> Iterator[TripleBatch]:
        return sample_epoch_batches(
            self._sample_triples, self._triples_per_epoch, self.settings.batch_size
        )

    def compute_losses(self, batch: TripleBatch, epoch: int, progress: float) -> Iterator[Tensor]:
        return self._objective.compute_losses(self.training_model, batch)

    @torch.no_grad()
    def evaluate(self) -> Evaluation:
        user_vectors, item_vectors = self.model.vectors()
        self._check_finite(user_vectors)
        self._check_finite(item_vectors)
        recall = self._score_users(user_vectors, item_vectors, VALIDATION)[_RECALL_ROW]
        return Evaluation({"val": float(recall.nanmean())}, {"model": self.model.state_dict()})

    @torch.no_grad()
    def compute_final_scores(self) -> ScoreGroups:
        self.model.load_state_dict(self.best_checkpoint["model"])
        user_vectors, item_vectors = self.model.eval().vectors()
        environments = self.task.test_environments
        test_splits = {split for split, _ in environments.values()}
        user_scores = {
            split: self._score_users(user_vectors, item_vectors, split) for split in test_splits
        }

        scores = {"val": self.get_best_score()}
        score_groups = {"scores": scores}
        for row, prefix in _SCORE_PREFIXES.items():
            environment_scores = {}
            for name, (split, user_mask) in environments.items():
                mean = user_scores[split][row, user_mask].nanmean()
                if not mean.isnan():
                    environment_scores[name] = float(mean)
            pooled_scores = torch.cat([split_scores[row] for split_scores in user_scores.values()])
            scores[f"{prefix}test"] = float(pooled_scores.nanmean())
            for name, score in compute_stability_scores(environment_scores).items():
                scores[f"{prefix}{name}"] = score
            score_groups[f"{prefix}test_environments"] = environment_scores
        return score_groups

    def create_artifacts(self) -> SeedArtifacts:
        task = self.task
        known_interactions = torch.cat([task.interactions, task.negative_interactions], dim=1)
        self.model.load_state_dict(self.best_checkpoint["model"])
        recommendations = Recommendations(
            self.model, task.user_ids, task.item_ids, known_interactions
        )
        checkpoint = self.best_checkpoint | {
            "user_ids": task.user_ids,
            "item_ids": task.item_ids,
            "known": known_interactions,
            "num_envs": self._objective.num_envs,
        }
        table = recommendations.top(self.settings.top_k)
        return SeedArtifacts(checkpoint, tables={"recommendations": table})

    def check_test_split(self, allow_empty: bool) -> None:
        test_users = self._interactions[0, self._interaction_splits >= TEST]
        if not (test_users < self.task.num_users).any():
            raise InputError(
                f"the test score is undefined: none of the {len(test_users)} test interactions is "
                "by a user with a training interaction; choose another split"
            )

    def get_score_names(self) -> dict[str, list[str]]:
        return {"test_environments": list(self.task.test_environments)}

    def _score_users(self, user_vectors: Tensor, item_vectors: Tensor, split: int) -> Tensor:
        """Ranks the items of `split`, excluding each user's interactions in earlier splits.

        Returns:
            Recall@K and NDCG@K as [2, num_users], with NaN for users without an item in `split`.
        """
        top_k = self.settings.top_k
        relevant = self._interactions[:, self._interaction_splits == split]
        excluded = self._interactions[:, self._interaction_splits < split]
        users = relevant[0, relevant[0] < self.task.num_users].unique()
        items, _ = top_items(user_vectors[users], item_vectors, users, excluded, top_k)
        scores = torch.full((2, self.task.num_users), torch.nan, dtype=torch.float64)
        scores[:, users.cpu()] = recall_and_ndcg(items, users, relevant, top_k).cpu()
        return scores
