"""The interface that stable learning requires of a layer."""

from typing import Any

from torch import Tensor, nn

from tar_ext import checks
from tar_ext.nn.fused import is_in_backward_pass


class EnvAttention(nn.Module):
    """A module that computes edge attention with one attention vector per environment.

    Args:
        num_envs: the number of environments, including the observed environment 0.

    Attributes:
        attention_cache: while this is a list, each call appends `(env, alpha)` to it. `alpha` has
            the attention weights before dropout, and is differentiable only with respect to the
            attention vector of environment 0.
        active_env: the environment of a call that names none, or None for environment 0.
    """

    attention_cache: list[tuple[int, Tensor]] | None = None
    active_env: int | None = None
    _has_used_active_env = False

    def __init__(self, num_envs: int) -> None:
        super().__init__()
        self.num_envs = checks.check_int("num_envs", num_envs, checks.MAX_SIZE, min_value=1)

    def constructed_parameters(self) -> list[nn.Parameter]:
        """Returns the attention vectors of the constructed environments, 1 to `num_envs - 1`."""
        raise NotImplementedError

    def _get_default_env(self) -> int:
        if self.active_env is not None:
            self._has_used_active_env = True
            return self.active_env
        if self._has_used_active_env and is_in_backward_pass():
            raise RuntimeError(
                "activation checkpointing repeats this call after StableLearning has left its "
                "environment; pass the argument of node_losses to the layer as env="
            )
        return 0

    def _compute_attention(self, inputs: Any, env: int, detach_inputs: bool) -> Tensor:
        """Returns the attention weights [E + num_self_loops, H] of environment `env`.

        With `detach_inputs`, every tensor except the attention vector must be detached.
        """
        raise NotImplementedError

    def _compute_and_cache_attention(self, inputs: Any, env: int) -> Tensor:
        env = checks.check_int("env", env, self.num_envs - 1)
        alpha = self._compute_attention(inputs, env, detach_inputs=False)
        if self.attention_cache is not None:
            if env == 0:
                cached_alpha = self._compute_attention(inputs, env, detach_inputs=True)
            else:
                cached_alpha = alpha.detach()
            self.attention_cache.append((env, cached_alpha))
        return alpha
