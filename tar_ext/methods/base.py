"""The interface between the trainer and a method."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional

from tar_ext import checks, distributed
from tar_ext.errors import InputError
from tar_ext.graph import Graph

MAX_FLOAT_OPTION = 1e6


@dataclass(frozen=True)
class Batch:
    """The input of one training step: N nodes for the model, and M per-node losses.

    This class is the full batch, where M = N. In a mini-batch, N counts the nodes of this
    process's subgraph, and M the training nodes that any process sampled.

    Attributes:
        x: [N, F] node features, dense or sparse CSR.
        graph: the graph over the N nodes.
        y: [M] class labels, -1 outside `mask`.
        mask: [M] booleans, the training nodes.
        env_id: [M] environment indices, -1 outside `mask`.
        domain_id: [M] domain indices, -1 outside `mask`.
        num_classes: the number of classes.
        n_id: [M] node indices in the full graph, or None for the full batch.
        epoch: the current epoch, starting at 1.
        progress: the fraction of the schedule's epochs that precede `epoch`, in [0, 1).
    """

    x: Tensor
    graph: Graph
    y: Tensor
    mask: Tensor
    env_id: Tensor
    domain_id: Tensor
    num_classes: int
    n_id: Tensor | None = None
    epoch: int = field(default=1, kw_only=True)
    progress: float = field(default=0.0, kw_only=True)

    @property
    def targets(self) -> Tensor:
        """[N] class labels for the rows of `x`, -1 outside the training nodes."""
        return self.y

    def collect(self, values: Tensor) -> Tensor:
        """Maps `values` [N, ...], one row per row of `x`, to [M, ...], one row per loss."""
        return values

    def collect_all(self, values: Tensor) -> tuple[Tensor, Tensor | None]:
        """Gathers `values` [N, ...], one row per row of `x`, from all ranks.

        Returns:
            values: one row for each node, labeled or not, that any rank's batch contains.
            n_id: the indices of those nodes in the full graph, or None for the full batch.
        """
        return values, None

    def select_nodes(self, values: Tensor) -> Tensor:
        """Maps `values` [..., nodes of the full graph] to [..., M] on the batch's device."""
        if self.n_id is not None:
            values = values[..., self.n_id.to(values.device)]
        return values.to(self.mask.device)

    def cross_entropy(self, logits: Tensor) -> Tensor:
        """Returns the [M] losses of `logits` [N, num_classes], 0 outside `mask`."""
        losses = functional.cross_entropy(logits, self.targets, reduction="none", ignore_index=-1)
        return self.collect(losses)

    def node_losses(self, model: nn.Module, **options: Any) -> Tensor:
        """Calls `model(x, graph, **options)` and returns the [M] losses, 0 outside `mask`."""
        return self.cross_entropy(model(self.x, self.graph, **options))

    def shares(self) -> Tensor:
        """Returns [M] weights w for which `w @ losses` is an unbiased estimate of the mean loss."""
        return self.mask / self.mask.sum()


def tunable(default: Any, choices: Sequence[Any], *, off: Any = None) -> Any:
    """Declares a dataclass field that `compare` tunes.

    Args:
        default: the field's default value.
        choices: the values that tuning samples from.
        off: the value that turns off a component of the method, which tuning always tries. The
            default is 0 or False if that is one of `choices`.
    """
    if off is None and 0 in choices:
        off = choices[choices.index(0)]
    return field(default=default, metadata={"choices": tuple(choices), "off": off})


@dataclass
class Method(ABC):
    """Base class of training methods. A subclass is a dataclass whose fields are its options.

    The trainer copies the method for each seed, calls `num_envs`, `start` and `attach` once, and
    then calls `losses` for each batch. Neither the trainer nor a method modifies an option.

    Attributes:
        name: identifies the method in run directories and reports. The default is the class name
            in lowercase.
        default_model: the backbone that the command uses without `--model`.
        reads_unlabeled_nodes: whether the method uses the features, hidden states or predictions
            of nodes outside the training mask, other than through the model's message passing.
        state: the method's modules, parameters and buffers. Checkpoints store its `state_dict`,
            and its parameters are optimized with the model's. A tensor that `start` or `attach`
            recomputes on resume is a non-persistent buffer.
        node_losses: the latest loss of each node of the full graph, or None.
        weights: the latest weight of each node of the full graph, or None. The trainer saves both
            if the method sets them.
    """

    name: ClassVar[str]
    default_model: ClassVar[str] = "gcn"
    reads_unlabeled_nodes: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        # Runs are identified by the name, so a subclass must not inherit it.
        cls.name = vars(cls).get("name", cls.__name__.lower())

    def __post_init__(self) -> None:
        for option in fields(self):
            if isinstance(option.default, float):
                checks.check_float(option.name, getattr(self, option.name), MAX_FLOAT_OPTION)
            elif type(option.default) is int:
                checks.check_int(option.name, getattr(self, option.name), checks.MAX_SIZE)
        self.state = nn.ModuleDict()
        self.node_losses: Tensor | None = None
        self.weights: Tensor | None = None

    def num_envs(self, full_batch: Batch) -> int:
        """Returns the number of attention vectors that each layer of the model needs."""
        return 1

    def start(self, full_batch: Batch, sampled: bool = False) -> None:  # noqa: B027
        """Initializes `state` from the data, before the model is built.

        Args:
            full_batch: the full graph. It is on the CPU if `sampled` is true.
            sampled: whether `losses` will receive mini-batches.
        """

    def attach(self, model: nn.Module, batch: Batch) -> None:  # noqa: B027
        """Initializes the part of `state` that depends on the untrained `model`.

        Args:
            model: the model that will be trained.
            batch: a batch on the model's device.
        """

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Returns the optimizer's parameter groups for `state`."""
        trainable = [parameter for parameter in self.state.parameters() if parameter.requires_grad]
        return [{"params": trainable}] if trainable else []

    def for_evaluation(self, model: nn.Module, full_batch: Batch) -> nn.Module:
        """Returns the model to evaluate after an epoch, and to save if its score is the best."""
        return model

    def postprocess_logits(self, logits: Tensor, full_batch: Batch) -> Tensor:
        """Maps the evaluated model's `logits` [N, num_classes] to those that are scored."""
        return logits

    @abstractmethod
    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        """Yields the scalar losses of `batch`. The optimizer steps after each one."""


@dataclass
class FullBatchMethod(Method):
    """Base class of methods that support neither mini-batches nor multiple processes."""

    def start(self, full_batch: Batch, sampled: bool = False) -> None:
        requirement = f"method {self.name!r} trains on the whole graph, in one process"
        if sampled:
            raise InputError(f"{requirement}, but a sampler is set; remove the sampler")
        world_size = distributed.get_world_size()
        if world_size > 1:
            raise InputError(f"{requirement}, but the world size is {world_size}; omit torchrun")


@dataclass
class ERM(Method):
    """Empirical risk minimization: the mean loss of the training nodes."""

    name = "erm"

    def losses(self, model: nn.Module, batch: Batch) -> Iterator[Tensor]:
        yield (batch.shares() * batch.node_losses(model)).sum()
