"""Finds the C++ compiler and the CUDA toolkit. Only a build needs them, not a cache hit."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch

from tar_ext.native.errors import CXX_HINT, BuildError

DEFAULT_CUDA_HOME = Path("/usr/local/cuda")


@dataclass(frozen=True)
class CudaToolkit:
    """A directory that contains `bin/nvcc`.

    Attributes:
        version: such as "13.2".
        architectures: those that nvcc can compile for, such as 90 for sm_90.
    """

    root: Path
    version: str
    architectures: tuple[int, ...]

    @property
    def nvcc(self) -> Path:
        return self.root / "bin" / "nvcc"

    def get_gencode_flags(self, targets: Sequence[str]) -> list[str]:
        """Returns nvcc's flags for the compute capabilities `targets`, such as "9.0".

        A capability that nvcc does not know gets the PTX of the nearest older one, which the
        driver compiles when the kernels first run.
        """
        flags = set()
        for target in targets:
            requested = int(target.replace(".", ""))
            if requested < min(self.architectures):
                raise BuildError(
                    f"CUDA {self.version} cannot compile for compute capability {target}. Install "
                    "torch and the CUDA toolkit for an older CUDA version, or exclude that GPU "
                    "from CUDA_VISIBLE_DEVICES or TORCH_CUDA_ARCH_LIST"
                )
            nearest = max(number for number in self.architectures if number <= requested)
            code = "sm" if nearest == requested else "compute"
            flags.add(f"-gencode=arch=compute_{nearest},code={code}_{nearest}")
        return sorted(flags)


def find_cxx_compiler() -> str:
    """Returns the path of the compiler that torch will call."""
    if sys.platform == "win32":
        raise BuildError("Windows is not supported. Use WSL, or set TAR_EXT_BACKEND to reference")
    command = os.environ.get("CXX") or "c++"
    path = shutil.which(shlex.split(command)[0])
    if path is None:
        raise BuildError(f"the compiler {command} was not found. {CXX_HINT}")
    return path


def find_cuda_toolkit() -> CudaToolkit:
    """Returns the first toolkit that has the same major version as torch's CUDA.

    The search order is `CUDA_HOME`, `CUDA_PATH`, NVIDIA's nvcc wheel, `PATH` and /usr/local/cuda.
    """
    if torch.version.cuda is None:
        raise BuildError(f"torch {torch.__version__} has no CUDA support. Install a CUDA build")
    major_version = torch.version.cuda.split(".")[0]
    rejected = []
    for root in dict.fromkeys(_iterate_toolkit_roots(major_version)):
        toolkit = _inspect_toolkit(root)
        if toolkit is None:
            rejected.append(f"{root} has no working bin/nvcc")
        elif toolkit.version.split(".")[0] != major_version:
            rejected.append(f"{root} has CUDA {toolkit.version}")
        else:
            return toolkit
    if int(major_version) >= 13:
        hint = f'Run pip install "cuda-toolkit[cccl,nvcc]=={_get_toolkit_wheel_version()}"'
    else:  # the wheels of older versions do not contain the nvcc executable
        hint = f"Install the CUDA {torch.version.cuda} toolkit, and set CUDA_HOME to its directory"
    raise BuildError(
        f"torch requires nvcc {major_version}.x, which was not found ({'; '.join(rejected)}). "
        f"{hint}"
    )


def _iterate_toolkit_roots(major_version: str) -> Iterator[Path]:
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if os.environ.get(variable):
            yield Path(os.environ[variable]).absolute()
    for wheel in metadata.distributions(name="nvidia-cuda-nvcc"):
        yield Path(str(wheel.locate_file(f"nvidia/cu{major_version}")))
    nvcc = shutil.which("nvcc")
    if nvcc is not None:
        yield Path(nvcc).resolve().parent.parent
    yield DEFAULT_CUDA_HOME


def _inspect_toolkit(root: Path) -> CudaToolkit | None:
    nvcc = root / "bin" / "nvcc"
    try:
        version_output = subprocess.check_output([nvcc, "--version"], text=True)
        architecture_output = subprocess.check_output([nvcc, "--list-gpu-code"], text=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    version = re.search(r"release (\d+\.\d+)", version_output)
    architectures = tuple(map(int, re.findall(r"sm_(\d+)", architecture_output)))
    if version is None or not architectures:
        return None
    return CudaToolkit(root, version[1], architectures)


def _get_toolkit_wheel_version() -> str:
    """Returns the version of the cuda-toolkit package that torch pins."""
    requirements = "\n".join(metadata.requires("torch") or [])
    pinned = re.search(r"^cuda-toolkit\S*==([\d.]+\d)", requirements, re.MULTILINE)
    return pinned[1] if pinned else f"{torch.version.cuda}.*"
