"""The operators. Each has a public function, a PyTorch reference, kernels and a self-test."""

import torch

# The custom operators look up cached layouts at run time. A captured CUDA graph would keep the
# addresses of the layouts after they are replaced, so inductor must not capture these operators.
OPERATOR_TAGS = (torch.Tag.cudagraph_unsafe,)
