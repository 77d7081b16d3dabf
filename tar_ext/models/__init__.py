"""Node classification backbones, called as `model(x, graph)`, and recommender models."""

from tar_ext.models.backbone import MODELS, Backbone
from tar_ext.models.layerwise import predict_by_layers
from tar_ext.models.polynormer import Polynormer
from tar_ext.models.recommenders import NGCF, LightGCN, RecommenderBackbone, StableRecommender
from tar_ext.models.stacks import APPNP, GAT, GCN, SGC, ConvStack

__all__ = [
    "APPNP",
    "GAT",
    "GCN",
    "MODELS",
    "NGCF",
    "SGC",
    "Backbone",
    "ConvStack",
    "LightGCN",
    "Polynormer",
    "RecommenderBackbone",
    "StableRecommender",
    "predict_by_layers",
]
