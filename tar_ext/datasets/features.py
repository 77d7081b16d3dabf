"""Dense node features from sparse bags of words."""

import copy
import hashlib
import json
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import svds

from tar_ext.datasets.storage import load_cached_array
from tar_ext.datasets.task import NodeTask

NUM_SVD_FEATURES = 128


def parse_feature_lists(text: bytes, num_nodes: int, num_features: int) -> sparse.csr_array:
    """Parses each node's JSON list of feature ids as a binary matrix [num_nodes, num_features]."""
    feature_ids_by_node = json.loads(text)
    id_lists = [sorted(set(feature_ids_by_node[str(node)])) for node in range(num_nodes)]
    rows = np.repeat(np.arange(num_nodes), [len(ids) for ids in id_lists])
    columns = [feature_id for ids in id_lists for feature_id in ids]
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(num_nodes, num_features))


def compute_svd_embedding(matrix: sparse.csr_array) -> np.ndarray:
    """Projects the rows onto the leading right singular vectors, largest singular value first."""
    initial_vector = np.random.default_rng(0).standard_normal(min(matrix.shape))
    _, singular_values, components = svds(
        matrix, k=NUM_SVD_FEATURES, v0=initial_vector, return_singular_vectors="vh"
    )
    components = components[np.argsort(-singular_values)]
    # A singular vector's sign is arbitrary. Making its largest entry positive is deterministic.
    largest_index = np.abs(components).argmax(axis=1, keepdims=True)
    components *= np.sign(np.take_along_axis(components, largest_index, axis=1))
    return (matrix @ components.T).astype(np.float32)


def reduce_features(task: NodeTask) -> NodeTask:
    """Returns `task` with at most `NUM_SVD_FEATURES` features, which makes training cheaper.

    Wider features are normalized per node, projected by a cached SVD, and scaled to variance 1.
    """
    x = task.data.x
    if x.shape[1] <= NUM_SVD_FEATURES:
        return task

    def compute_embedding() -> np.ndarray:
        normalized = torch.nn.functional.normalize(x, dim=1).numpy()
        return compute_svd_embedding(sparse.csr_array(normalized))

    checksum = hashlib.sha256(x.contiguous().numpy().data).hexdigest()[:16]
    embedding = torch.from_numpy(load_cached_array(f"svd-{checksum}", [], compute_embedding))
    embedding = embedding - embedding.mean(dim=0)
    data = copy.copy(task.data)
    data.x = embedding / embedding.std()
    return replace(task, data=data, comparable=False)
