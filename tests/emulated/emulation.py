"""Builds the CUDA sources against shim/, and calls functions in a worker process that loads them.

The kernels register under the CPU dispatch key, so tests pass CPU tensors to them. The worker runs
under AddressSanitizer and UBSan, and newly allocated memory is filled with NaN.
"""

import ctypes
import multiprocessing
import os
import subprocess
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from unittest import mock

import torch

from tar_ext.native.build_config import STABLE_ABI

SHIM_DIRECTORY = Path(__file__).with_name("shim")
TORCH_DIRECTORY = Path(torch.__file__).parent
EMULATED_TORCH_FUNCTIONS = ("get_current_cuda_stream", "create_device_guard", "delete_device_guard")
DEFAULT_DEVICE_PROPERTIES = {
    "seed": 0,
    "multiprocessors": 3,
    "resident_blocks": 3,
    "cooperative": 1,
    "max_threads": 1024,
}

_library = None


class Crash(Exception):
    """A sanitizer or the emulator aborted the worker. The message is its report."""


class Emulator:
    """A worker process that has loaded the library whose path `get_library()` returns."""

    def __init__(self, get_library, log_path):
        self.log_path = log_path
        runtimes = [_run_gcc(f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
        environment = {
            "LD_PRELOAD": " ".join(runtimes),
            "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:"
            "malloc_fill_byte=255:max_malloc_fill_size=4000000:malloc_context_size=2",
            "TAR_EXT_BACKEND": "reference",  # does not load the CPU kernels
            "OMP_NUM_THREADS": "1",
        }
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, environment):
            self.pool.submit(os.getpid)  # starts the worker while the compiler runs
        self.pool.submit(_initialize_worker, get_library(), log_path).result()

    def call(self, function, *arguments, **device_properties):
        """Returns `function(*arguments)`. Keywords override DEFAULT_DEVICE_PROPERTIES."""
        try:
            return self.pool.submit(
                _call_in_worker, function, arguments, DEFAULT_DEVICE_PROPERTIES | device_properties
            ).result()
        except BrokenProcessPool:
            raise Crash(self.log_path.read_text()) from None

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self.pool.shutdown(cancel_futures=True)


def _run_gcc(*arguments):
    process = subprocess.run(["g++", *map(str, arguments)], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def build_library(flags_by_source, build_directory):
    """Compiles each source with its optimization and sanitizer flags. Returns the library path."""
    common_flags = ["-std=c++20", "-g1", "-fPIC", f"-I{SHIM_DIRECTORY}", "-c"]
    # The sanitizers do not support the scheduler's stack switching, so it is built without them.
    object_paths = [build_directory / "emulator.o"]
    scheduler_source = SHIM_DIRECTORY / "emulator.cpp"
    _run_gcc(*common_flags, "-O1", "-U_FORTIFY_SOURCE", scheduler_source, "-o", object_paths[0])
    for source, flags in flags_by_source.items():
        object_paths.append(build_directory / f"{source.stem}.o")
        _run_gcc(
            *common_flags,
            *flags,
            "-fno-sanitize-recover=all",
            STABLE_ABI,
            "-DUSE_CUDA",
            "-DTAR_EXT_GPU_KEY=CPU",
            *(f"-Daoti_torch_{name}=emulated_{name}" for name in EMULATED_TORCH_FUNCTIONS),
            f"-I{source.parents[1]}",
            *("-isystem", TORCH_DIRECTORY / "include"),
            *("-xc++", source, "-o", object_paths[-1]),
        )
    library_path = build_directory / "emulated.so"
    _run_gcc(
        "-shared",
        "-fsanitize=address,undefined",
        *object_paths,
        *(f"-L{TORCH_DIRECTORY / 'lib'}", "-ltorch_cpu"),
        *("-o", library_path),
    )
    return library_path


def _initialize_worker(library_path, log_path):
    global _library
    with log_path.open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    _library = ctypes.CDLL(library_path)


def _call_in_worker(function, arguments, device_properties):
    for name, value in device_properties.items():
        ctypes.c_int.in_dll(_library, f"emulator_{name}").value = value
    try:
        return function(*arguments)
    finally:
        ctypes.CDLL(None).fflush(None)
