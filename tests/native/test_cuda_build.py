"""What nvcc and a CUDA build of torch can verify without a GPU."""

import os
import re
import shutil
import subprocess
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest
import torch

from tar_ext.native import BuildError, cache, toolchain
from tar_ext.native.build_config import SOURCE_ROOT, get_cuda_build_config

ARCHITECTURES = (75, 80, 90, 120)


@pytest.fixture
def toolkit(require_tool):
    try:
        return toolchain.find_cuda_toolkit()
    except BuildError as error:
        return require_tool(None, f"a CUDA toolkit: {error}")


@pytest.fixture
def get_minimal_cuda_config(toolkit, minimal_build_config):
    return lambda: replace(get_cuda_build_config(), root=minimal_build_config.root)


@pytest.mark.parametrize("source", sorted(SOURCE_ROOT.glob("*/*.cu")), ids=lambda path: path.name)
def test_cuda_source_compiles_without_warnings_or_float32_spills(toolkit, source, tmp_path):
    command = [
        toolkit.nvcc,
        *get_cuda_build_config().flags,
        *("-std=c++17", "--expt-relaxed-constexpr", "--threads=2", "-Xptxas=-v"),
        *("--Werror=all-warnings", "-Xcompiler=-Wall,-Wextra,-Werror"),
        *(f"-gencode=arch=compute_{number},code=sm_{number}" for number in ARCHITECTURES),
        *(f"-I{SOURCE_ROOT}", "-isystem", Path(torch.__file__).parent / "include"),
        *("-c", source, "-o", tmp_path / "kernels.o"),
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    # In a mangled name, "kernelIf" is a kernel whose first template argument is float.
    pattern = r"entry function '(\w+kernelIf\w+)' for 'sm_(\d+)'\n.*\n.* (\d+) bytes spill stores"
    reports = re.findall(pattern, result.stderr)
    assert {int(number) for _, number, _ in reports} == set(ARCHITECTURES)
    assert [(name, number) for name, number, spill_bytes in reports if spill_bytes != "0"] == []


def test_load_builds_ahead_of_time_and_registers_cuda_kernels(toolkit, run_python):
    script = """
import torch
from tar_ext import native
import tar_ext.ops.attention, tar_ext.ops.flow, tar_ext.ops.spmm
native.load(torch.device("cuda"))
names = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
print(*(name for name in names if name.startswith("tar_ext::")))
"""
    result = run_python("-c", script, CUDA_VISIBLE_DEVICES="", TORCH_CUDA_ARCH_LIST="9.0")
    sources = "".join(path.read_text() for path in SOURCE_ROOT.glob("*/*.cu"))
    expected = {f"tar_ext::{name}" for name in re.findall(r'\.impl\(\s*"(\w+)"', sources)}
    assert len(expected) >= 3
    assert set(result.stdout.split()) == expected


def test_multi_architecture_library_is_found_on_each_architecture(
    get_minimal_cuda_config, set_visible_gpus, monkeypatch
):
    set_visible_gpus()
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0+PTX")
    path = cache.get_or_build_library(get_minimal_cuda_config())
    log = (path.parent / "build.log").read_text()
    assert set(re.findall(r",code=(\w+)", log)) == {"sm_80", "sm_90"}

    monkeypatch.setenv("CXX", "/missing/c++")
    for capabilities in [[(8, 0)], [(9, 0)], [(9, 0), (8, 0)]]:
        set_visible_gpus(*capabilities)
        assert cache.get_or_build_library(get_minimal_cuda_config()) == path
    for capabilities in [[(7, 5)], [(9, 0), (12, 0)]]:
        set_visible_gpus(*capabilities)
        assert cache.find_library(get_minimal_cuda_config()) is None


def test_gpu_newer_than_toolkit_gets_ptx(toolkit, get_minimal_cuda_config, set_visible_gpus):
    set_visible_gpus((99, 0))
    path = cache.get_or_build_library(get_minimal_cuda_config())
    log = (path.parent / "build.log").read_text()
    assert set(re.findall(r",code=(\w+)", log)) == {f"compute_{max(toolkit.architectures)}"}


def test_nvcc_wheel_builds_without_system_toolkit(
    get_minimal_cuda_config, set_visible_gpus, require_tool, monkeypatch, tmp_path
):
    wheel = next(iter(metadata.distributions(name="nvidia-cuda-nvcc")), None)
    require_tool(wheel and int(torch.version.cuda.split(".")[0]) >= 13, "NVIDIA's nvcc wheel")
    bin_directory = tmp_path / "bin"
    bin_directory.mkdir()
    for tool in ("c++", "gcc", "g++", "as", "ld", "which", "rm"):
        (bin_directory / tool).symlink_to(shutil.which(tool))
    monkeypatch.setenv("PATH", str(bin_directory))
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.delenv("CUDA_PATH", raising=False)
    set_visible_gpus((9, 0))
    path = cache.get_or_build_library(get_minimal_cuda_config())
    log = (path.parent / "build.log").read_text()
    assert re.search(rf"{re.escape(str(wheel.locate_file('nvidia')))}/cu\d+/bin/nvcc ", log)
    assert str(toolchain.DEFAULT_CUDA_HOME) not in log


def test_rejected_host_compiler_error_names_cc(
    get_minimal_cuda_config, set_visible_gpus, monkeypatch, tmp_path
):
    compiler = tmp_path / "g++-99"
    compiler.write_text('#!/bin/sh\nexec g++ -U__GNUC__ -D__GNUC__=99 "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", os.fspath(compiler))
    set_visible_gpus((9, 0))
    with pytest.raises(BuildError, match=r"unsupported GNU version.*Set CC to a g\+\+"):
        cache.get_or_build_library(get_minimal_cuda_config())
    monkeypatch.setenv("CC", "g++")
    assert cache.get_or_build_library(get_minimal_cuda_config()).is_file()
