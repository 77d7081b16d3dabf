"""Training objectives for recommenders, and top-K lists from a trained one.

The models are in `tar_ext.models`, and sampling and ranking metrics in `tar_ext.ranking`.
"""

from tar_ext.recommender.batch import TripleBatch, sample_epoch_batches
from tar_ext.recommender.objectives import (
    ERMObjective,
    Objective,
    StableObjective,
    check_method,
    create_objective,
)
from tar_ext.recommender.recommendations import MAX_TOP_K, Recommendations

__all__ = [
    "MAX_TOP_K",
    "ERMObjective",
    "Objective",
    "Recommendations",
    "StableObjective",
    "TripleBatch",
    "check_method",
    "create_objective",
    "sample_epoch_batches",
]
