"""Recommenders that propagate embeddings over the bipartite graph of users and items."""

from tar_ext.models.recommenders.backbone import RECOMMENDERS, RecommenderBackbone
from tar_ext.models.recommenders.base import Recommender
from tar_ext.models.recommenders.lightgcn import LightGCN
from tar_ext.models.recommenders.ngcf import NGCF
from tar_ext.models.recommenders.stable import StableRecommender

__all__ = [
    "NGCF",
    "RECOMMENDERS",
    "LightGCN",
    "Recommender",
    "RecommenderBackbone",
    "StableRecommender",
]
