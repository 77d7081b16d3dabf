"""Compiles one library, given the arguments of `cpp_extension.load` as JSON.

It runs as a script in a subprocess, which isolates the user's program from the build's environment
variables, output and crashes.
"""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any


def compile_library(load_arguments: dict[str, Any]) -> None:
    import ninja

    # torch looks for ninja on PATH, which lacks it unless the virtual environment is activated.
    os.environ["PATH"] = os.pathsep.join([ninja.BIN_DIR, os.environ.get("PATH", os.defpath)])

    from torch.utils import cpp_extension

    if "extra_cuda_cflags" in load_arguments:
        _symlink_cudart(Path(load_arguments["build_directory"]))
    cpp_extension.load(is_python_module=False, verbose=True, **load_arguments)


def _symlink_cudart(directory: Path) -> None:
    """Appends the CUDA runtime that torch has loaded to the linker's search path.

    The linker finds no other libcudart.so if nvcc is a wrapper script or comes from a wheel.
    """
    match = re.search(r"/.*/libcudart[-.].*", Path("/proc/self/maps").read_text())
    if match is not None:
        (directory / "libcudart.so").symlink_to(match[0])
        search_path = filter(None, [os.environ.get("LIBRARY_PATH"), str(directory)])
        os.environ["LIBRARY_PATH"] = os.pathsep.join(search_path)


if __name__ == "__main__":
    compile_library(json.loads(sys.argv[1]))
