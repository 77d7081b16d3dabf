"""The CUDA self-test of each operator, for `tar-ext doctor` and scripts/gpu_check.py.

Each operator passes its own function to `native.use_kernels`, which runs it before the first use.
"""

from tar_ext.native import SelfTest
from tar_ext.ops.attention.self_test import verify_attention
from tar_ext.ops.attention_spmm.self_test import verify_attention_spmm
from tar_ext.ops.diffusion.self_test import verify_diffusion
from tar_ext.ops.flow.self_test import verify_flow
from tar_ext.ops.spmm.self_test import verify_spmm

__all__ = [
    "SELF_TESTS",
    "verify_attention",
    "verify_attention_spmm",
    "verify_diffusion",
    "verify_flow",
    "verify_spmm",
]

SELF_TESTS: dict[str, SelfTest] = {
    "flow": verify_flow,
    "spmm": verify_spmm,
    "attention": verify_attention,
    "attention_spmm": verify_attention_spmm,
    "diffusion": verify_diffusion,
}
