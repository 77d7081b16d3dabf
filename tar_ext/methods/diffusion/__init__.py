"""Node weights and targets from graph diffusion. docs/diffusion.md states the equations."""

from tar_ext.methods.diffusion.loss import DiffusionLoss
from tar_ext.methods.diffusion.method import Diffusion
from tar_ext.methods.diffusion.reweighter import DiffusionReweighter

__all__ = ["Diffusion", "DiffusionLoss", "DiffusionReweighter"]
