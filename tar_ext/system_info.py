"""What `tar-ext doctor` reports: the machine, the toolchain, the settings and the kernels."""

import contextlib
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import tar_ext
from tar_ext import native, settings
from tar_ext.native import cache, toolchain
from tar_ext.ops.self_test import SELF_TESTS


def describe_machine() -> dict[str, Any]:
    """Returns the versions and the hardware, as run.json and the benchmarks' results store them."""
    return {
        "tar_ext": tar_ext.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "torch_geometric": metadata.version("torch_geometric"),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _get_cpu_model(),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())],
    }


def describe_installation(build: bool) -> dict[str, Any]:
    """Returns the doctor's report.

    Args:
        build: whether to compile the libraries that this machine can use and the cache lacks.
    """
    device_types = ["cpu"] if torch.version.cuda is None else ["cpu", "cuda"]
    kernels = {name: _describe_kernels(torch.device(name), build) for name in device_types}
    return {
        "machine": describe_machine(),
        "toolchain": _describe_toolchain(),
        "settings": {
            "backend": settings.get_backend(),
            "cache": str(settings.get_cache_directory()),
            "data": str(settings.get_data_directory()),
        },
        "kernels": {name: report for name, report in kernels.items() if report is not None},
    }


def _get_cpu_model() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return match[1] if match else platform.processor()


def _describe_toolchain() -> dict[str, str | None]:
    report = {
        "c++": None,
        "ninja": metadata.version("ninja"),
        "cuda_toolkit": None,
        "cuda_of_toolkit": None,
        "cuda_of_torch": torch.version.cuda,
    }
    with contextlib.suppress(native.BuildError):
        report["c++"] = toolchain.find_cxx_compiler()
    with contextlib.suppress(native.BuildError):
        toolkit = toolchain.find_cuda_toolkit()
        report["cuda_toolkit"] = str(toolkit.root)
        report["cuda_of_toolkit"] = toolkit.version
    return report


def _describe_kernels(device: torch.device, build: bool) -> dict[str, Any] | None:
    """Returns the state of the library for `device`, or `None` if there is no GPU to build for."""
    report: dict[str, Any] = {}
    try:
        config = native.LIBRARIES[device.type].get_build_config()
        if not config.targets:
            return None
        report["target"] = ";".join(config.targets)
        if not build and cache.find_library(config) is None:
            hint = "run tar-ext doctor --build, or call an operator"
            return report | {"status": "not built", "hint": hint}
        library_path = native.load(device)
    except native.BuildError as error:
        return report | {"status": "failed", "cause": str(error)}

    report |= {"status": "ready", "library": str(library_path)}
    if device.type == "cpu":
        report["lanes"] = torch.ops.tar_ext.cpu_lanes()
    elif torch.cuda.is_available():
        report["self_tests"] = _run_self_tests(device)
        if set(report["self_tests"].values()) != {"passed"}:
            report["status"] = "failed"
    return report


def _run_self_tests(device: torch.device) -> dict[str, str]:
    """Returns "passed" or the error message for each operator."""
    results = {}
    for operator_name, self_test in SELF_TESTS.items():
        try:
            native.load(device, self_test)
        except native.BuildError as error:
            results[operator_name] = str(error)
        else:
            results[operator_name] = "passed"
    return results
