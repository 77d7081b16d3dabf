"""The build cache, which has one directory per build, named `KEY-TARGET[-TARGET...]`.

A build holds the directory's lock, and publishes the library by an atomic rename.
"""

import atexit
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

from tar_ext import settings
from tar_ext.native import toolchain
from tar_ext.native.build_config import BuildConfig
from tar_ext.native.errors import BuildError, parse_build_log

_MIN_FREE_BYTES = 20_000_000
# The CPU sources that are compiled with another directory's. The two resulting translation units
# take about equally long, and only the second disables auto-vectorization.
_CPU_TRANSLATION_UNITS = {"dropout": "flow", "graph": "flow", "attention": "spmm"}


def get_build_directory(config: BuildConfig) -> Path:
    name = "-".join([config.compute_key(), *config.targets])
    return settings.get_cache_directory() / "kernels" / name


def find_library(config: BuildConfig) -> Path | None:
    """Returns a cached library that was built for all of `config.targets`, and possibly others."""
    prefix = f"{config.compute_key()}-"
    for directory in sorted(settings.get_cache_directory().glob(f"kernels/{prefix}*")):
        targets = directory.name.removeprefix(prefix).split("-")
        if not set(config.targets).issubset(targets):
            continue
        for path in directory.glob("*.so"):
            # Loading a truncated library would crash the process.
            if os.access(path, os.R_OK) and path.stem == _hash_file(path):
                return path
    return None


def get_or_build_library(config: BuildConfig) -> Path:
    """Returns the library's path. Of several concurrent processes, only one compiles it."""
    if not config.targets:
        raise BuildError(
            "no GPU is visible. Set TORCH_CUDA_ARCH_LIST to a compute capability, such as 9.0"
        )
    path = find_library(config)
    if path is not None:
        return path

    from filelock import FileLock  # slow to import, and unused on a cache hit

    toolchain.find_cxx_compiler()  # also links the CUDA library
    toolkit = toolchain.find_cuda_toolkit() if config.device_type == "cuda" else None
    directory = _make_writable_directory(get_build_directory(config))
    # The operating system releases this lock if its process is killed.
    with FileLock(directory / "lock"):
        return find_library(config) or _build_library(config, toolkit, directory)


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:20]


def _make_writable_directory(directory: Path) -> Path:
    """Creates `directory`, or a temporary replacement if it is not writable."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
        if shutil.disk_usage(directory).free < _MIN_FREE_BYTES:
            raise OSError(f"the disk of {directory} is full")
    except OSError as error:
        warnings.warn(
            f"tar_ext cannot write to its cache ({error}), so it compiles in a temporary directory "
            "on every run. Set TAR_EXT_CACHE to a writable directory.",
            stacklevel=2,
        )
        directory = Path(tempfile.mkdtemp(prefix="tar_ext-"))
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


def _build_library(
    config: BuildConfig, toolkit: toolchain.CudaToolkit | None, directory: Path
) -> Path:
    name = f"tar_ext_{config.device_type}"
    load_arguments: dict[str, Any] = {
        "name": name,
        "extra_include_paths": [str(config.root)],
    }
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    if toolkit is None:
        load_arguments["extra_cflags"] = config.flags
    else:
        gencode_flags = toolkit.get_gencode_flags(config.targets)
        load_arguments["extra_cuda_cflags"] = [*config.flags, *gencode_flags]
        environment["CUDA_HOME"] = str(toolkit.root)

    notice = f"tar_ext: compiling the {config.device_type.upper()} kernels, once, into {directory}"
    print(notice, file=sys.stderr)
    for stale_directory in directory.glob("scratch-*"):  # left by a killed build
        shutil.rmtree(stale_directory, ignore_errors=True)
    log_path = directory / "build.log"
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=directory) as scratch_directory:
        load_arguments["build_directory"] = scratch_directory
        load_arguments["sources"] = _write_translation_units(config, Path(scratch_directory))
        script = Path(__file__).with_name("compile.py")
        command = [sys.executable, "-P", str(script), json.dumps(load_arguments)]
        with log_path.open("w") as log:
            process = subprocess.run(command, env=environment, stdout=log, stderr=log)
        if process.returncode != 0:
            raise parse_build_log(log_path, config.device_type)
        path = Path(scratch_directory, f"{name}.so")
        return path.replace(directory / f"{_hash_file(path)}.so")


def _write_translation_units(config: BuildConfig, output_directory: Path) -> list[str]:
    """Combines the sources of each directory, so that torch's headers are parsed less often."""
    includes: dict[Path, list[str]] = {}
    for source in config.sources:
        unit_name = source.parent.name
        if config.device_type == "cpu":
            unit_name = _CPU_TRANSLATION_UNITS.get(unit_name, unit_name)
        unit_path = output_directory / f"{unit_name}{source.suffix}"
        line = f'#include "{source.relative_to(config.root).as_posix()}"\n'
        includes.setdefault(unit_path, []).append(line)
    for unit_path, lines in includes.items():
        unit_path.write_text("".join(lines))
    return [str(unit_path) for unit_path in includes]
