"""The sources, flags and targets of each device type's library, and its cache key."""

import hashlib
import os
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from tar_ext import settings
from tar_ext.native.errors import BuildError

SOURCE_ROOT = settings.get_resource_directory("csrc")

# Restricts the sources to the stable ABI of torch 2.10.
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"

# Indexed by torch's CPU capability. The cache key could not describe -march=native.
_VECTOR_FLAGS = {
    "AVX2": ("-mavx2", "-mfma", "-mprfchw"),
    "AVX512": ("-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma", "-mprfchw"),
}


@dataclass(frozen=True)
class BuildConfig:
    """The inputs of one shared library.

    Attributes:
        targets: the CPU's capability, such as "AVX2", or the GPUs' compute capabilities.
        flags: the compiler's flags, except those that select GPU architectures.
        root: the directory whose subdirectories contain the sources.
    """

    device_type: str
    targets: tuple[str, ...]
    flags: tuple[str, ...]
    root: Path = SOURCE_ROOT

    @property
    def sources(self) -> list[Path]:
        return sorted(self.root.glob("*/*.cu" if self.device_type == "cuda" else "*/*.cpp"))

    def compute_key(self) -> str:
        """Hashes all that the library depends on except `targets`, without paths or timestamps."""
        system = (sys.platform, platform.machine(), platform.libc_ver())
        digest = hashlib.sha256(repr((self.flags, str(torch.__version__), system)).encode())
        headers = [*self.root.glob("*/*.h"), *self.root.glob("*/*.cuh")]
        for path in sorted(self.sources + headers):
            digest.update(path.relative_to(self.root).as_posix().encode())
            digest.update(path.read_bytes())
        return f"{self.device_type}-{digest.hexdigest()[:20]}"


def get_cpu_build_config(capability: str | None = None) -> BuildConfig:
    """Returns the configuration for `capability`, which defaults to this CPU's."""
    if capability is None:
        capability = torch.backends.cpu.get_cpu_capability()
    flags = (STABLE_ABI, "-O3", "-ffp-contract=fast", "-fvisibility=hidden")
    return BuildConfig("cpu", (capability,), flags + _VECTOR_FLAGS.get(capability, ()))


def get_cuda_build_config() -> BuildConfig:
    """Returns the configuration for the visible GPUs, or without any for `TORCH_CUDA_ARCH_LIST`.

    The variable never overrides a visible GPU, because container images often set it to a long or
    outdated list. Without either, `targets` is empty.
    """
    capabilities = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    if not capabilities:
        capabilities = _parse_arch_list(os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    targets = tuple(f"{major}.{minor}" for major, minor in sorted(capabilities))
    return BuildConfig("cuda", targets, (STABLE_ABI, "-O3", "-DUSE_CUDA"))


def _parse_arch_list(arch_list: str) -> set[tuple[int, int]]:
    capabilities = set()
    for entry in arch_list.replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
        if match is None:
            raise BuildError(
                f"TORCH_CUDA_ARCH_LIST contains {entry!r}. Set it to compute capabilities, "
                'such as "8.0;9.0"'
            )
        capabilities.add((int(match[1]), int(match[2])))
    return capabilities
