"""The first call in a new process, under the conditions that break just-in-time builds."""

import os
import shutil
import signal
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tar_ext import native, settings
from tar_ext.native import cache
from tar_ext.native.build_config import SOURCE_ROOT, get_cpu_build_config, get_cuda_build_config

FIRST_CALL_SCRIPT = """
import torch
from concurrent.futures import ThreadPoolExecutor
from tar_ext import geometric_reweight
def compute_weights(_):
    loss, edge_index = torch.tensor([0.0, 1.0]), torch.tensor([[0], [1]])
    return geometric_reweight(loss, edge_index, steps=1, beta=0, step_size=0.1)
print(*ThreadPoolExecutor(2).map(compute_weights, range(2)))
"""
EXPECTED_OUTPUT = "tensor([0.4500, 0.5500]) tensor([0.4500, 0.5500])\n"
BUILD_NOTICE = "compiling the CPU kernels"

MINIMAL_BUILD_SCRIPT = """
import ctypes, dataclasses, pathlib, sys
from tar_ext.native import build_config, cache
config = dataclasses.replace(build_config.get_cpu_build_config(), root=pathlib.Path(sys.argv[1]))
print(ctypes.CDLL(cache.get_or_build_library(config)).get_value())
"""


@pytest.fixture
def warm_cache(cpu_library, tmp_path):
    """A private cache with a copy of the library that the other tests use."""
    directory = tmp_path / "cache" / "kernels" / cpu_library.parent.name
    directory.mkdir(parents=True)
    shutil.copy(cpu_library, directory)
    return tmp_path / "cache"


def test_concurrent_processes_compile_once_after_killed_build(
    run_python, minimal_build_config, tmp_path
):
    (minimal_build_config.root / "minimal/minimal.cpp").write_text(
        'extern "C" __attribute__((visibility("default"))) int get_value() { return 7; }\n'
    )
    # PATH has a compiler but no ninja, as in a virtual environment that is not activated.
    bin_directory = tmp_path / "bin"
    bin_directory.mkdir()
    for tool in ("c++", "as", "ld", "which", "sleep"):
        (bin_directory / tool).symlink_to(shutil.which(tool))
    marker = tmp_path / "compiling"
    blocking_compiler = bin_directory / "blocking-g++"
    blocking_compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *" -c "*) : > {marker}; sleep 60;; esac\nexec c++ "$@"\n'
    )
    blocking_compiler.chmod(0o755)
    arguments = "-c", MINIMAL_BUILD_SCRIPT, minimal_build_config.root
    options = {"TAR_EXT_CACHE": tmp_path / "a cache", "PATH": bin_directory, "wait": False}

    killed_process = run_python(*arguments, CXX=blocking_compiler, **options)
    while not marker.exists():
        assert killed_process.poll() is None, killed_process.stderr.read()
        time.sleep(0.05)
    os.killpg(killed_process.pid, signal.SIGKILL)
    killed_process.communicate()
    assert list(tmp_path.glob("*/kernels/*/scratch-*"))

    concurrent_processes = [run_python(*arguments, **options) for _ in range(3)]
    outputs = [process.communicate(timeout=300) for process in concurrent_processes]
    assert [stdout for stdout, _ in outputs] == ["7\n"] * 3, outputs
    assert sum(stderr.count(BUILD_NOTICE) for _, stderr in outputs) == 1
    assert not list(tmp_path.glob("*/kernels/*/scratch-*"))


@pytest.mark.parametrize(
    ("torch_module", "statement"),
    [
        ("torch", "from tar_ext import Graph, geometric_reweight"),
        ("torch._dynamo", "from tar_ext.methods import TAR"),  # for torch.compiler.disable
    ],
)
def test_import_loads_only_torch_and_writes_nothing(run_python, tmp_path, torch_module, statement):
    script = f"""
import sys, {torch_module}
before = set(sys.modules)
{statement}
packages = {{name.split(".")[0] for name in set(sys.modules) - before}}
print(*packages - sys.stdlib_module_names)
"""
    result = run_python("-c", script, HOME=tmp_path, TAR_EXT_CACHE=None, XDG_CACHE_HOME=None)
    assert result.stdout == "tar_ext\n"
    assert not list(tmp_path.iterdir())


def test_warm_cache_requires_no_compiler_and_no_writes(run_python, warm_cache):
    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in warm_cache.rglob("*")}

    original_times = get_modification_times()
    script = FIRST_CALL_SCRIPT + "import sys; assert 'torch_geometric' not in sys.modules"
    result = run_python("-c", script, TAR_EXT_CACHE=warm_cache, CXX="/missing/c++", PATH="")
    assert result.stdout == EXPECTED_OUTPUT
    assert get_modification_times() == original_times
    assert BUILD_NOTICE not in result.stderr


def test_missing_compiler_falls_back_to_reference_with_one_warning(run_python, tmp_path):
    options = {"TAR_EXT_CACHE": tmp_path, "CXX": "/missing/c++", "TAR_EXT_BACKEND": None}
    result = run_python("-W", "always", "-c", FIRST_CALL_SCRIPT, **options)
    assert result.stdout == EXPECTED_OUTPUT
    (warning,) = [line for line in result.stderr.splitlines() if "no CPU kernels" in line]
    assert "/missing/c++" in warning
    assert "Install a C++ compiler" in warning


def test_compile_error_quotes_first_error_and_log_path(minimal_build_config):
    (minimal_build_config.root / "minimal/minimal.h").write_text("#include <absent.h>\n")
    with pytest.raises(native.BuildError, match=r"absent\.h.*CXX") as error:
        cache.get_or_build_library(minimal_build_config)
    (log_path,) = settings.get_cache_directory().rglob("build.log")
    assert str(log_path) in str(error.value)


def test_unwritable_cache_falls_back_to_private_directory(minimal_build_config):
    settings.get_cache_directory().touch()  # unlike permissions, a file also blocks root
    with pytest.warns(UserWarning, match="TAR_EXT_CACHE") as warnings:
        path = cache.get_or_build_library(minimal_build_config)
    assert len(warnings) == 1
    assert path.parent.stat().st_mode & 0o077 == 0


def test_full_cache_disk_falls_back_to_private_directory(minimal_build_config, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=4096))
    with pytest.warns(UserWarning, match="is full"):
        path = cache.get_or_build_library(minimal_build_config)
    assert not path.is_relative_to(settings.get_cache_directory())


def test_truncated_library_is_rebuilt(minimal_build_config):
    path = cache.get_or_build_library(minimal_build_config)
    size = path.stat().st_size
    os.truncate(path, size // 2)
    assert cache.get_or_build_library(minimal_build_config).stat().st_size == size


def test_build_directory_depends_on_content_target_and_torch(
    tmp_path, monkeypatch, set_visible_gpus
):
    config = get_cpu_build_config()
    root = shutil.copytree(SOURCE_ROOT, tmp_path / "csrc", copy_function=shutil.copy)
    copied_config = replace(config, root=root)
    assert cache.get_build_directory(copied_config) == cache.get_build_directory(config)

    with (root / "flow/arithmetic.h").open("a") as header:
        header.write(" ")
    configs = [copied_config, *map(get_cpu_build_config, ("DEFAULT", "AVX2", "AVX512"))]
    for capability in [(8, 0), (9, 0)]:
        set_visible_gpus(capability)
        configs.append(get_cuda_build_config())
    directories = [cache.get_build_directory(config) for config in configs]
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    directories.append(cache.get_build_directory(config))
    assert len(set(directories)) == len(directories)


def test_cpu_build_config_has_only_portable_flags_and_cpp_sources():
    config = get_cpu_build_config("DEFAULT")
    assert not any(flag.startswith(("-m", "-fopenmp")) for flag in config.flags)
    assert {path.suffix for path in config.sources} == {".cpp"}


def test_visible_gpus_override_arch_list(monkeypatch, set_visible_gpus):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "12.0 9.0a;9.0+PTX;8.6")
    set_visible_gpus()
    assert get_cuda_build_config().targets == ("8.6", "9.0", "12.0")
    set_visible_gpus((7, 5), (7, 5))
    assert get_cuda_build_config().targets == ("7.5",)


@pytest.mark.parametrize(
    ("arch_list", "message"),
    [("", "no GPU is visible"), ("8.0;Hopper", "TORCH_CUDA_ARCH_LIST contains 'Hopper'")],
)
def test_cuda_build_without_valid_target_raises(monkeypatch, set_visible_gpus, arch_list, message):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", arch_list)
    set_visible_gpus()
    with pytest.raises(native.BuildError, match=message):
        cache.get_or_build_library(get_cuda_build_config())


def test_two_torch_versions_share_one_cache(run_python, warm_cache, require_tool, request):
    other_torch = require_tool(request.config.getoption("other_torch"), "--other-torch")
    root = str(SOURCE_ROOT.parent)
    other_path = os.pathsep.join([other_torch, root])
    results = [
        run_python("-c", FIRST_CALL_SCRIPT, PYTHONPATH=path, TAR_EXT_CACHE=warm_cache)
        for path in (other_path, root, other_path)
    ]
    assert [result.stdout for result in results] == [EXPECTED_OUTPUT] * 3
    assert [BUILD_NOTICE in result.stderr for result in results] == [True, False, False]
    assert not list(warm_cache.glob("kernels/cuda-*"))
