"""Training methods. A method computes losses from a model and a batch; the caller owns the loop.

The names that are imported eagerly depend on torch alone. The others also import PyG, so they are
imported on first access.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tar_ext.methods.base import ERM, Batch, Method, tunable
from tar_ext.methods.diffusion import Diffusion
from tar_ext.methods.tar import TAR, PaperTAR
from tar_ext.methods.whole_graph import WholeGraphWeights
from tar_ext.selection import biased_selection

if TYPE_CHECKING:
    from tar_ext.methods.registry import (
        CIT,
        DANN,
        EERM,
        GATDVD,
        GNM,
        IRM,
        KLDRO,
        METHODS,
        SRGNN,
        CommunityDRO,
        Coral,
        Flood,
        GroupDRO,
        LogitAdjustment,
        Propagation,
        SelfTraining,
        Stable,
        StableTAR,
        VREx,
    )
    from tar_ext.methods.stable_learning import StableLearning

__all__ = [
    "CIT",
    "DANN",
    "EERM",
    "ERM",
    "GATDVD",
    "GNM",
    "IRM",
    "KLDRO",
    "METHODS",
    "SRGNN",
    "TAR",
    "Batch",
    "CommunityDRO",
    "Coral",
    "Diffusion",
    "Flood",
    "GroupDRO",
    "LogitAdjustment",
    "Method",
    "PaperTAR",
    "Propagation",
    "SelfTraining",
    "Stable",
    "StableLearning",
    "StableTAR",
    "VREx",
    "WholeGraphWeights",
    "biased_selection",
    "tunable",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module_name = "stable_learning" if name == "StableLearning" else "registry"
    return getattr(importlib.import_module(f"{__name__}.{module_name}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
