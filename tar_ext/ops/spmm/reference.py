"""SpMM and its gradients in plain PyTorch: the test oracle and the fallback.

The arguments are those of the functions in `kernels`, with `edge_index` for the topology. Sums
have the dtype of `edge_weight`, and are then rounded to that of `x`.
"""

from torch import Tensor

from tar_ext.graph.csr import AdjacencySpec, get_message_edges


def spmm(edge_index: Tensor, spec: AdjacencySpec, edge_weight: Tensor, x: Tensor) -> Tensor:
    (src, dst), edge_id = get_message_edges(edge_index.long(), spec)
    out = edge_weight.new_zeros(spec.num_dst_nodes, x.shape[1], x.shape[2])
    return out.index_add_(0, dst, edge_weight[edge_id, :, None] * x.to(out.dtype)[src]).to(x.dtype)


def spmm_backward(
    edge_index: Tensor,
    spec: AdjacencySpec,
    edge_weight: Tensor,
    x: Tensor,
    grad_out: Tensor,
    needs_grad_weight: bool = True,
    needs_grad_x: bool = True,
) -> tuple[Tensor | None, Tensor | None]:
    (src, dst), edge_id = get_message_edges(edge_index.long(), spec)
    grad_message = grad_out.to(edge_weight.dtype)[dst]
    grad_weight = None
    if needs_grad_weight:
        grad_weight = edge_weight.new_zeros(edge_weight.shape)
        grad_weight.index_copy_(0, edge_id, (x[src] * grad_message).sum(dim=2))
    grad_x = None
    if needs_grad_x:
        grad_x = edge_weight.new_zeros(x.shape)
        grad_x = grad_x.index_add_(0, src, edge_weight[edge_id, :, None] * grad_message).to(x.dtype)
    return grad_weight, grad_x
