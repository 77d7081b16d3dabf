"""A row-wise transform of `x` that is part of a model's call, but not of its `state_dict`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

type InputTransform = Callable[[Tensor], Tensor]

_ATTRIBUTE_NAME = "_tar_ext_input_transform"


def set_input_transform(model: nn.Module, transform: InputTransform | None) -> None:
    """Makes `model(x, ...)` compute with `transform(x)`. It replaces an earlier transform."""
    if not hasattr(model, _ATTRIBUTE_NAME):
        if transform is None:
            return
        model.register_forward_pre_hook(_transform_arguments, with_kwargs=True)
    setattr(model, _ATTRIBUTE_NAME, transform)


def apply_input_transform(model: nn.Module, x: Tensor) -> Tensor:
    """Applies the transform of `model`, if it has one, to any rows `x` [n, in_channels]."""
    transform = getattr(model, _ATTRIBUTE_NAME, None)
    return x if transform is None else transform(x.to_dense())


def _transform_arguments(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args:
        return (apply_input_transform(model, args[0]), *args[1:]), kwargs
    return args, kwargs | {"x": apply_input_transform(model, kwargs["x"])}
