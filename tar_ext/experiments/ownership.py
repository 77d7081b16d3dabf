"""Ensures that no two seeds or trials train the same weights."""

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from tar_ext.errors import InputError
from tar_ext.experiments.settings import CommonSettings

# The storages of the tensors that a trainer has received. Only the keys are used.
_claimed_storages = WeakIdKeyDictionary()


def claim_weights(module: nn.Module) -> None:
    """Records the tensors of `module` that training modifies.

    Raises:
        InputError: one of them shares its memory with a module of an earlier call.
    """
    tensors = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
    for prefix, layer in module.named_modules():
        if getattr(layer, "track_running_stats", False):
            tensors |= layer.named_buffers(prefix, recurse=False)
    storages = {
        name: tensor.untyped_storage()
        for name, tensor in tensors.items()
        if not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided
    }
    for name, storage in storages.items():
        if storage in _claimed_storages:
            raise InputError(
                f"model returned a module whose tensor {name!r} it has returned before, so one "
                "seed or trial would continue the training of another; construct the module "
                "inside the function, or pass lambda: copy.deepcopy(module)"
            )
    for storage in storages.values():
        _claimed_storages[storage] = None


def check_model_is_new(settings: CommonSettings) -> None:
    """Claims one module of a custom model, so that reuse is detected before any seed is trained."""
    if callable(settings.model):
        with torch.random.fork_rng(devices=[]):
            claim_weights(settings.model())
