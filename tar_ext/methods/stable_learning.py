"""Stable learning on graphs: Algorithm 1 of Zhang et al., "Stable Prediction on Graphs"."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tar_ext import checks
from tar_ext.errors import InputError
from tar_ext.methods.base import MAX_FLOAT_OPTION
from tar_ext.methods.reweighting import OBSERVED_ENV, EnvReweight, compute_weighted_sum
from tar_ext.nn.environments import EnvAttention


class StableLearning:
    """Computes the three losses of a stable learning iteration.

    Environment 0 is the observed one, and environments 1 to K are constructed.

    Args:
        model: a model whose `EnvAttentionConv` layers all have `num_envs` = K + 1, with K >= 2,
            such as the result of `tar_ext.nn.convert(model, num_envs=K + 1)`.
        local_weight: the coefficient of the local term, which aligns the observed environment's
            attention weights with those of the constructed environments.
        global_weight: the coefficient of the global term, the standard deviation of the
            constructed environments' losses.

    Attributes:
        constructed_parameters: the attention vectors of the constructed environments.
    """

    def __init__(
        self, model: nn.Module, local_weight: float = 1.0, global_weight: float = 1.0
    ) -> None:
        self.model = model
        self.local_weight = checks.check_float("local_weight", local_weight, MAX_FLOAT_OPTION)
        self.global_weight = checks.check_float("global_weight", global_weight, MAX_FLOAT_OPTION)
        self.layers = [layer for layer in model.modules() if isinstance(layer, EnvAttention)]
        env_counts = sorted({layer.num_envs for layer in self.layers})
        if len(env_counts) != 1 or env_counts[0] < 3:
            raise InputError(
                "model requires EnvAttentionConv layers that all have the same num_envs of at "
                f"least 3, but it has {len(self.layers)} such layers with num_envs {env_counts}; "
                "for a model with GATConv layers, call tar_ext.nn.convert(model, num_envs=...)"
            )
        self.num_constructed = env_counts[0] - 1
        self.constructed_parameters = [
            parameter for layer in self.layers for parameter in layer.constructed_parameters()
        ]

    def updates(
        self,
        node_losses: Callable[[int], Tensor],
        mask: Tensor,
        environments: Tensor,
        reweight: Callable[..., Tensor] | None = None,
    ) -> Iterator[Tensor]:
        """Yields the scalar losses of one iteration. Step the optimizer after each one.

        A loss is differentiable only in the parameters that its update may change. All other
        gradients are None, so the optimizer skips those parameters, including their weight decay
        and momentum.

        Args:
            node_losses: `node_losses(env)` calls the model, and returns one loss per node or one
                per node of `mask`. During the call, `env` is the default environment of every
                layer, so the model does not need to pass it on.
            mask: [N] booleans, the training nodes, which form the observed environment.
            environments: [K, N] booleans, the training nodes of each constructed environment. An
                environment without nodes, which a small batch can produce, is skipped.
            reweight: `reweight(losses, mask=env_mask)` returns the [N] weights of an environment,
                as `partial(geometric_reweight, graph=edge_index)` does. The default is uniform.
        """

        def reweight_env(losses: Tensor, mask: Tensor, env: int) -> Tensor:
            if reweight is None:
                return mask / mask.sum().clamp(min=1)
            return reweight(losses, mask=mask)

        return self.generate_updates(node_losses, mask, environments, reweight_env)

    def generate_updates(
        self,
        node_losses: Callable[[int], Tensor],
        mask: Tensor,
        environments: Tensor,
        reweight_env: EnvReweight,
    ) -> Iterator[Tensor]:
        """Like `updates`, with a weight function that also receives the environment's index.

        A stateful reweighter needs the index, because the function is called once per iteration
        for the observed environment, and up to three times for each constructed one.
        """
        self._validate_masks(mask, environments)
        env_masks = [mask, *environments]
        active_envs = (environments.any(dim=1).nonzero().squeeze(1) + 1).tolist()

        def compute_risk(env: int) -> Tensor:
            # Inference uses only the observed environment, so no other updates running statistics.
            modules = () if env == OBSERVED_ENV else self.model.modules()
            with _freeze_running_stats(modules), self._activate_environment(env):
                losses = _expand_to_all_nodes(node_losses(env), mask)
            return compute_weighted_sum(reweight_env(losses, env_masks[env], env), losses)

        def compute_constructed_risks() -> Tensor:
            return torch.stack([compute_risk(env) for env in active_envs])

        constructed_parameters = set(self.constructed_parameters)
        shared_parameters = [
            parameter
            for parameter in self.model.parameters()
            if parameter not in constructed_parameters
        ]

        # Update 1 fits each constructed attention vector to its environment.
        if active_envs:
            with self._freeze_parameters(shared_parameters):
                loss = compute_constructed_risks().sum()
            with self._require_optimizer_parameters():
                yield loss

        # Update 2 trains the backbone and the observed environment's attention vector.
        with self._freeze_parameters(constructed_parameters), self._cache_attention():
            global_term = compute_global_term(compute_constructed_risks()) if active_envs else 0
            # This pass comes last, because DDP expects the gradients of the latest forward pass.
            loss = compute_risk(OBSERVED_ENV) + self.global_weight * global_term
            local_term = sum(_compute_local_term(layer, active_envs) for layer in self.layers)
            loss = loss + self.local_weight * local_term
        yield loss

        # Update 3 reduces the global term through the constructed attention vectors.
        if len(active_envs) > 1:
            with self._freeze_parameters(shared_parameters):
                loss = compute_global_term(compute_constructed_risks())
            yield loss

    def _validate_masks(self, mask: Tensor, environments: Tensor) -> None:
        checks.check_node_mask("mask", mask)
        expected_shape = [self.num_constructed, len(mask)]
        if environments.dtype != torch.bool or list(environments.shape) != expected_shape:
            raise InputError(
                f"environments is {environments.dtype} of shape {list(environments.shape)}; pass "
                f"booleans of shape {expected_shape}, with one row per constructed environment"
            )
        if (environments & ~mask).any():
            raise InputError("environments contains nodes outside mask; pass environments & mask")

    @contextmanager
    def _freeze_parameters(self, parameters: Iterable[nn.Parameter]) -> Iterator[None]:
        self.model.zero_grad(set_to_none=True)
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        if any(map(nn.parameter.is_lazy, trainable)):
            raise InputError("model has uninitialized lazy layers; call it once before updates()")
        for parameter in trainable:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in trainable:
                parameter.requires_grad_(True)

    @contextmanager
    def _activate_environment(self, env: int) -> Iterator[None]:
        for layer in self.layers:
            layer.active_env = env
        try:
            yield
        finally:
            for layer in self.layers:
                layer.active_env = None

    @contextmanager
    def _require_optimizer_parameters(self) -> Iterator[None]:
        """Raises if the model's optimizers step, but none has the constructed attention vectors.

        That happens if an optimizer was created before `convert` added these parameters.
        """
        stepped: set[Tensor] = set()

        def record_parameters(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
            for group in optimizer.param_groups:
                stepped.update(group["params"])

        with register_optimizer_step_pre_hook(record_parameters):
            yield
        trainable = [vectors for vectors in self.constructed_parameters if vectors.requires_grad]
        is_missing = len(trainable) > 0 and stepped.isdisjoint(trainable)
        if is_missing and not stepped.isdisjoint(self.model.parameters()):
            raise InputError(
                "the optimizer lacks the attention vectors of the constructed environments; create "
                "it after convert(), or call optimizer.add_param_group({'params': "
                "stable_learning.constructed_parameters})"
            )

    @contextmanager
    def _cache_attention(self) -> Iterator[None]:
        for layer in self.layers:
            layer.attention_cache = []
        try:
            yield
        finally:
            for layer in self.layers:
                layer.attention_cache = None


def compute_global_term(risks: Tensor) -> Tensor:
    """Returns the sample standard deviation of `risks` [K], or 0 for K = 1.

    It is computed as a norm, whose gradient is 0 and not NaN when all risks are equal.
    """
    return torch.linalg.vector_norm(risks - risks.mean()) / max(1, len(risks) - 1) ** 0.5


def _compute_local_term(layer: EnvAttention, active_envs: list[int]) -> Tensor | int:
    """Sums the mean squared difference to the observed attention weights over `active_envs`."""

    def get_cached_weights(env: int) -> list[Tensor]:
        return [weights for cached_env, weights in layer.attention_cache or () if cached_env == env]

    observed_calls = get_cached_weights(OBSERVED_ENV)
    expected_edge_counts = [len(weights) for weights in observed_calls]
    terms = []
    for env in active_envs:
        constructed_calls = get_cached_weights(env)
        edge_counts = [len(weights) for weights in constructed_calls]
        if edge_counts != expected_edge_counts:
            raise InputError(
                f"a layer was called with edge counts {edge_counts} in environment {env}, but "
                f"{expected_edge_counts} in environment 0; omit each layer's env= or pass the "
                "argument of node_losses, and drop edges before updates(), not inside the model"
            )
        for observed, constructed in zip(observed_calls, constructed_calls, strict=True):
            squared_error = functional.mse_loss(observed, constructed, reduction="sum")
            terms.append(squared_error / max(1, constructed.numel()))
    return sum(terms)


def _expand_to_all_nodes(losses: Tensor, mask: Tensor) -> Tensor:
    """Maps losses [N, ...] or [mask.sum(), ...] to [N], averaging over trailing dimensions."""
    if losses.dim() == 0:
        raise InputError("node_losses returned a scalar; compute it with reduction='none'")
    if losses.dim() > 1:
        losses = losses.flatten(1).mean(dim=1)
    if len(losses) == len(mask):
        return losses
    num_labeled = int(mask.sum())
    if len(losses) != num_labeled:
        raise InputError(
            f"node_losses returned {len(losses)} losses; expected {len(mask)} (one per node) or "
            f"{num_labeled} (one per node of mask)"
        )
    return losses.new_zeros(len(mask)).masked_scatter(mask, losses)


@contextmanager
def _freeze_running_stats(modules: Iterable[Any]) -> Iterator[None]:
    """Makes normalization layers use batch statistics without updating their running ones."""
    norm_layers = [
        module
        for module in modules
        if module.training and getattr(module, "track_running_stats", False)
    ]
    for layer in norm_layers:
        layer.track_running_stats = False
    try:
        yield
    finally:
        for layer in norm_layers:
            layer.track_running_stats = True
