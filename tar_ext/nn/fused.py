"""The base class of the layers that replace the `forward` of one of PyG's layers.

A fused layer derives from PyG's layer. If a call requires per-edge messages, which the kernels
never form, the layer falls back to the inherited `forward`. This module has the layers' uses of
the private interfaces of `MessagePassing` and of torch.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.modules import module as torch_module
from torch_geometric.inspector import Inspector
from torch_geometric.nn import Linear, MessagePassing
from torch_geometric.nn.aggr import SumAggregation

from tar_ext import checks
from tar_ext.graph import Adjacency
from tar_ext.graph.csr import get_message_edges

_MESSAGE_METHODS = ("message", "aggregate", "message_and_aggregate", "update", "edge_update")
_OVERRIDABLE_METHODS = (*_MESSAGE_METHODS, "explain_message", "propagate", "edge_updater")


class FusedConv(MessagePassing):
    """A `MessagePassing` layer that calls `propagate` only as a fallback."""

    _has_custom_methods = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._has_custom_methods = any(
            name in vars(base)
            for base in cls.__mro__
            if not base.__module__.startswith(("torch.", "torch_geometric.", "tar_ext.nn."))
            for name in _OVERRIDABLE_METHODS
        )

    @property
    def inspector(self) -> Inspector:
        return self.__dict__["inspector"]

    @inspector.setter
    def inspector(self, inspector: Inspector) -> None:
        # PyG evaluates annotations with a private function of `typing` whose signature changed in
        # Python 3.15. It does not need the results, so this layer's inspector skips the evaluation.
        inspector.eval_type = _skip_type_evaluation
        self.__dict__["inspector"] = inspector

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """Defers PyG's code generation, which writes to disk, until `_prepare_fallback`."""
        if self._has_custom_methods:  # the inherited code may not match their signatures
            super()._set_jittable_templates(raise_on_error)

    def _prepare_fallback(self) -> None:
        """Generates `propagate`, whose results differ from the generic method's for some flows."""
        if hasattr(type(self), "_jinja_propagate") or torch.compiler.is_compiling():
            return
        # These modes require the generic method, which their setters can select only afterwards.
        if not self.explain and self.decomposed_layers == 1:
            super()._set_jittable_templates()

    def _get_fallback_reason(self) -> str | None:
        """Returns what prevents this layer from using the kernels for any input, or None."""
        if self._has_custom_methods:
            return "a subclass that overrides message passing"
        return get_unfused_feature(self) or get_active_transform()

    def _get_explainer_mask(self, adjacency: Adjacency) -> Tensor | None:
        """Returns the edge mask [E + num_self_loops] of an active explainer."""
        if not self.explain:
            return None
        if self._edge_mask is None:
            raise ValueError("explain is True, but no edge mask is set; call PyG's set_masks")
        mask = self._edge_mask.sigmoid() if self._apply_sigmoid else self._edge_mask
        edge_index, spec, _ = adjacency
        message_edge_index, edge_id = get_message_edges(edge_index, spec)
        # As in PyG, a mask with a value per message also applies to the added self loops.
        if len(mask) != len(edge_id):
            num_nodes = min(spec.num_src_nodes, spec.num_dst_nodes)
            mask = functional.pad(mask[self._loop_mask], (0, num_nodes), value=1)
        checks.check_edge_weight_shape(mask, message_edge_index, "the explainer's edge mask")
        scale = mask.new_zeros(edge_index.shape[1] + spec.num_self_loops)
        return scale.index_copy(0, edge_id, mask)


def get_unfused_feature(layer: MessagePassing) -> str | None:
    """Returns the option, hook or replaced method of `layer` that the kernels lack, or None."""
    if layer.aggr not in ("add", "sum") or type(layer.aggr_module) is not SumAggregation:
        return f"aggr={layer.aggr!r}"
    if layer.flow not in ("source_to_target", "target_to_source"):
        return f"flow={layer.flow!r}"
    if (
        layer._propagate_forward_pre_hooks
        or layer._propagate_forward_hooks
        or layer._message_forward_pre_hooks
        or layer._message_forward_hooks
        or layer._aggregate_forward_pre_hooks
        or layer._aggregate_forward_hooks
        or layer._message_and_aggregate_forward_pre_hooks
        or layer._message_and_aggregate_forward_hooks
        or layer._edge_update_forward_pre_hooks
        or layer._edge_update_forward_hooks
    ):
        return "message passing hooks, which AttentionExplainer also registers"
    for name in _MESSAGE_METHODS:
        if name in layer.__dict__:
            return f"a replaced {name} method"
    if layer.explain and "explain_message" in layer.__dict__:
        return "a replaced explain_message method, which GraphMaskExplainer also sets"
    return None


def get_active_transform() -> str | None:
    """Returns the active program transform that the operators do not support, or None."""
    if torch._C._are_functorch_transforms_active():
        return "torch.func"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    if torch.jit.is_tracing():
        return "torch.jit.trace"
    return None


def is_in_backward_pass() -> bool:
    """Whether autograd is calling this code, as activation checkpointing makes it do."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def has_modified_call(module: nn.Module) -> bool:
    """Whether calling `module` runs a hook, or another `forward` than that of its class."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_backward_pre_hooks
        or torch_module._global_backward_hooks
        or "forward" in module.__dict__
    )


def is_plain_linear(lin: Any) -> bool:
    """Whether calling `lin` only multiplies by `lin.weight`, so that the call may be reordered.

    Pruning, spectral norm and lazy initialization use hooks. A parametrization changes the class.
    """
    return type(lin) is Linear and not has_modified_call(lin) and lin.bias is None


def _skip_type_evaluation(annotation: Any) -> Any:
    return annotation
