"""Small models and methods, and helpers that several test modules of the trainer use."""

import copy
from dataclasses import replace

from tar_ext.methods import METHODS
from tar_ext.models import Backbone

SMALL_GCN = Backbone(hidden=16, layers=2)
SMALL_GAT = replace(SMALL_GCN, name="gat", heads=2)

_FAST_OPTIONS = {
    "self-training": {"warmup_epochs": 0},
    "gnm": {"round_epochs": 5},
    "eerm": {"editors": 2, "mean_weight": 3.0},
}
ALL_METHODS = [
    method_class(**_FAST_OPTIONS.get(name, {})) for name, method_class in METHODS.items()
]


def remove_durations(report):
    """Returns a copy of a run's seed results without the values that depend on the clock."""
    results = copy.deepcopy(report["seeds"])
    for result in results:
        del result["seconds"]
        del result["history"]["seconds"]
    return results
