"""Reader for the `.pt` files that the GOOD benchmark publishes."""

from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr
from torch_geometric.data.storage import GlobalStorage

from tar_ext.datasets.task import MASKS, NodeTask
from tar_ext.errors import InputError
from tar_ext.io.files import StrPath
from tar_ext.io.parsing import PARSE_ERRORS, wrap_parse_errors

SHIFT_BY_STEM = {"covariate": "covariate", "concept": "concept", "no_shift": "none"}
_NODE_ATTRIBUTES = ("y", "env_id", "domain_id", *MASKS)


def load_good_file(path: StrPath) -> NodeTask:
    """Reads one of GOOD's node-level files as published, including its known data errors.

    Only tensors and PyG's `Data` are unpickled.

    Args:
        path: A file such as `GOODCora/word/processed/concept.pt`. The task's name is taken from
            the directories and its shift from the file name; a renamed file has the shift
            "unknown".

    Returns:
        The task. It is `comparable` if `path` has the layout of GOOD's archive.

    Raises:
        InputError: The file is corrupt, contains other objects, or is not a node-level graph.
    """
    path = Path(path).expanduser().absolute()
    attributes = _load_attributes(path)
    with wrap_parse_errors(path):
        data = _convert_to_data(attributes)
    # The archive's layout is GOOD<name>/<domain>/processed/<shift>.pt.
    has_archive_layout = len(path.parts) > 4 and path.parts[-4].startswith("GOOD")
    # Only Twitch stores floating-point labels, and only Twitch is scored by ROC-AUC.
    is_twitch = attributes["y"].is_floating_point()
    return NodeTask(
        name="-".join(path.parts[-4:-2]).lower() if has_archive_layout else path.stem,
        shift=SHIFT_BY_STEM.get(path.stem, "unknown"),
        data=data,
        num_classes=int(data.y.max()) + 1,
        metric="roc_auc" if is_twitch else "accuracy",
        domain_names=_get_domain_names(attributes),
        comparable=has_archive_layout and path.stem in SHIFT_BY_STEM,
    )


def _load_attributes(path: Path) -> dict[str, Any]:
    """Returns the attributes of the `Data` object in the file."""
    allowed_classes = [Data, GlobalStorage, DataEdgeAttr, DataTensorAttr]
    with path.open("rb") as file, torch.serialization.safe_globals(allowed_classes):
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except (UnpicklingError, RuntimeError, OSError, *PARSE_ERRORS) as error:
            raise InputError(
                f"{path} is corrupt, or contains objects other than tensors and a PyG Data, which "
                "are not safe to load; extract it from GOOD's archive again"
            ) from error
    # An InMemoryDataset is stored as the tuple (data, slices).
    graph = content[0] if isinstance(content, tuple) and content else content
    if not isinstance(graph, Data) or "_store" not in vars(graph):
        raise InputError(
            f"expected {path} to contain a PyG 2 Data object, but got {type(graph).__name__}"
        )
    return dict(graph.to_dict())


def _convert_to_data(attributes: dict[str, Any]) -> Data:
    """Validates `attributes` and copies them to a new `Data` with `NodeTask`'s conventions.

    The unpickled object is not reused: one from PyG 2.0 lacks fields that current methods expect.
    """
    # A no_shift file has no in-distribution masks and no domains.
    defaults = {
        "id_val_mask": attributes.get("val_mask"),
        "id_test_mask": attributes.get("test_mask"),
        "domain_id": torch.zeros(len(attributes.get("y", ()))),
    }
    attributes = defaults | attributes
    for name in (*_NODE_ATTRIBUTES, "x", "edge_index"):
        if not isinstance(attributes.get(name), Tensor):
            raise ValueError(f"it has no {name}, so it is not a node-level GOOD file")
    x = attributes["x"].float()
    num_nodes = len(x)
    for name in _NODE_ATTRIBUTES:
        if attributes[name].numel() != num_nodes:
            raise ValueError(f"{name} has {attributes[name].numel()} values for {num_nodes} nodes")
    edge_index = attributes["edge_index"].long()
    if ((edge_index < 0) | (edge_index >= num_nodes)).any():
        raise ValueError(f"edge_index has node indices outside 0 to {num_nodes - 1}")
    y = attributes["y"].flatten().nan_to_num(-1).long()
    masks = {name: attributes[name].flatten().bool() & (y >= 0) for name in MASKS}
    # CBAS also sets env_id on its validation and test nodes.
    env_id = torch.where(masks["train_mask"], attributes["env_id"].flatten().long(), -1)
    domain_id = attributes["domain_id"].flatten().long()
    return Data(x=x, edge_index=edge_index, y=y, env_id=env_id, domain_id=domain_id, **masks)


def _get_domain_names(attributes: dict[str, Any]) -> list[str] | None:
    """Returns the sorted distinct values of the attribute that `attributes["domain"]` names."""
    values = attributes.get(attributes.get("domain", ""))
    if isinstance(values, Tensor):
        values = values.flatten().tolist()
    if not values:
        return None
    return [str(value) for value in sorted(set(values))]
