"""Training runs, hyperparameter tuning, method comparison and prediction with stored models."""

from tar_ext.experiments.comparison import compare
from tar_ext.experiments.diagnosis import diagnose
from tar_ext.experiments.evaluation import evaluate
from tar_ext.experiments.inductive import hide_test_nodes
from tar_ext.experiments.loading import load_model, load_recommendations, load_schema
from tar_ext.experiments.prediction import Predictions, predict
from tar_ext.experiments.runs import run
from tar_ext.experiments.settings import RankingSettings, Settings
from tar_ext.experiments.split_summary import describe_splits
from tar_ext.graph.sampling import Neighbours, RandomWalks

__all__ = [
    "Neighbours",
    "Predictions",
    "RandomWalks",
    "RankingSettings",
    "Settings",
    "compare",
    "describe_splits",
    "diagnose",
    "evaluate",
    "hide_test_nodes",
    "load_model",
    "load_recommendations",
    "load_schema",
    "predict",
    "run",
]
