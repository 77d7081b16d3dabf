"""Loads the kernels at first use, and selects between them and the PyTorch reference."""

from pathlib import Path

import torch

from tar_ext import settings
from tar_ext.native.build_config import get_cpu_build_config, get_cuda_build_config
from tar_ext.native.errors import BuildError
from tar_ext.native.library import KernelLibrary, SelfTest

__all__ = ["LIBRARIES", "BuildError", "KernelLibrary", "SelfTest", "load", "use_kernels"]

LIBRARIES = {"cpu": KernelLibrary("cpu", get_cpu_build_config)}
# ROCm's GPUs also have the device type "cuda". They get no library, because the kernels assume
# NVIDIA's warps and torch would write hipified copies of the sources into csrc/.
if torch.version.hip is None:
    LIBRARIES["cuda"] = KernelLibrary("cuda", get_cuda_build_config)


def use_kernels(device: torch.device, self_test: SelfTest | None = None) -> bool:
    """Returns whether an operator runs its kernel, rather than its reference, on `device`.

    Args:
        device: the device of the operator's inputs.
        self_test: the operator's CUDA self-test, which is ignored on other devices.

    Raises:
        BuildError: if the kernel is unavailable and `TAR_EXT_BACKEND` is `native`.
    """
    backend = settings.get_backend()
    if backend == "reference":
        return False
    library = LIBRARIES.get(device.type)
    if library is not None and self_test in library.enabled:
        return True
    if backend == "native":
        load(device, self_test)
        return True
    return library is not None and library.try_load(device, self_test)


def load(device: torch.device, self_test: SelfTest | None = None) -> Path:
    """Registers the kernels for `device`, compiling them if necessary.

    Returns:
        The path of the shared library.

    Raises:
        BuildError: if the library cannot be built or loaded, or `self_test` fails.
    """
    if device.type not in LIBRARIES:
        name = "ROCm" if device.type == "cuda" else device.type.upper()
        raise BuildError(
            f"tar_ext has no {name} kernels. Set TAR_EXT_BACKEND to auto to use the reference"
        )
    return LIBRARIES[device.type].load(device, self_test)
