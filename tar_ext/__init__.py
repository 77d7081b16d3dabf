"""Topology-aware reweighting for graph neural networks under distribution shift."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tar_ext.graph import Graph
    from tar_ext.methods.diffusion import DiffusionLoss, DiffusionReweighter
    from tar_ext.ops.flow import flow_densities, geometric_reweight, geometric_reweight_reference

__version__ = "0.1.0"
__all__ = [
    "DiffusionLoss",
    "DiffusionReweighter",
    "Graph",
    "flow_densities",
    "geometric_reweight",
    "geometric_reweight_reference",
]

_MODULE_OF_ATTRIBUTE = {
    "DiffusionLoss": "tar_ext.methods.diffusion",
    "DiffusionReweighter": "tar_ext.methods.diffusion",
    "Graph": "tar_ext.graph",
    "flow_densities": "tar_ext.ops.flow",
    "geometric_reweight": "tar_ext.ops.flow",
    "geometric_reweight_reference": "tar_ext.ops.flow",
}


def __getattr__(name: str) -> Any:
    """Imports `name` on first access, so that `tar-ext --help` does not import torch."""
    if name not in _MODULE_OF_ATTRIBUTE:
        raise AttributeError(f"module 'tar_ext' has no attribute {name!r}")
    value = getattr(importlib.import_module(_MODULE_OF_ATTRIBUTE[name]), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
