"""Replaces PyG's layers in an existing model by the fused layers."""

import torch_geometric.nn as pyg
from torch import nn

from tar_ext import checks
from tar_ext.errors import InputError
from tar_ext.nn.attention import EnvAttentionConv
from tar_ext.nn.fused import get_unfused_feature
from tar_ext.nn.gcn import GCNConv

_FUSED_CLASSES = {pyg.GCNConv: GCNConv, pyg.GATConv: EnvAttentionConv}


def convert[M: nn.Module](model: M, num_envs: int = 1) -> M:
    """Converts each PyG `GCNConv` and `GATConv` in `model` to the fused layer, in place.

    Only the class of a layer changes. Its parameters, hooks and references remain, so an existing
    optimizer and `state_dict` stay valid. A layer is left unchanged if it is an instance of a
    subclass, does not aggregate by sum, or has a message passing hook or a replaced method.

    Args:
        model: any module, including a single layer.
        num_envs: the number of attention vectors per attention layer, for `StableLearning`. Above
            1, each layer gains parameters that start as copies of its attention vector. An
            existing optimizer does not contain those.

    Returns:
        `model` itself.

    Raises:
        InputError: if `num_envs` is above 1, and a layer already has another number above 1.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a torch.nn.Module")
    num_envs = checks.check_int("num_envs", num_envs, checks.MAX_SIZE, min_value=1)
    for name, layer in model.named_modules():
        has_environments = isinstance(layer, EnvAttentionConv) and layer.num_envs > 1
        if has_environments and num_envs not in (1, layer.num_envs):
            raise InputError(
                f"num_envs is {num_envs}, but the layer {name!r} already has {layer.num_envs} "
                "environments, whose attention vectors would be lost"
            )
    for layer in model.modules():
        if _is_convertible(layer):
            layer.__class__ = _FUSED_CLASSES[type(layer)]
        if isinstance(layer, EnvAttentionConv) and getattr(layer, "num_envs", 1) == 1:
            layer.create_environments(num_envs)
    return model


def _is_convertible(layer: nn.Module) -> bool:
    return (
        type(layer) in _FUSED_CLASSES
        and "forward" not in layer.__dict__
        and get_unfused_feature(layer) is None
    )
