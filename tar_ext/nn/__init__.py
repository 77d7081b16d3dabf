"""Graph layers that accept PyG's arguments and weights, and run on the fused kernels."""

from tar_ext.nn.attention import EnvAttentionConv
from tar_ext.nn.conversion import convert
from tar_ext.nn.dropout import dropout
from tar_ext.nn.gcn import GCNConv, propagate

__all__ = ["EnvAttentionConv", "GCNConv", "convert", "dropout", "propagate"]
