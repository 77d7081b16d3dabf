"""Toolkit discovery with stub nvcc executables, and the remedies in build errors."""

import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

from tar_ext.native import BuildError, toolchain
from tar_ext.native.errors import parse_build_log

SEARCH_ORDER = ["CUDA_HOME", "CUDA_PATH", "wheel", "PATH", "default"]
TOOLKIT = toolchain.CudaToolkit(Path("cuda"), "13.0", (75, 80, 86, 90, 120))


@pytest.fixture
def install_toolkit(tmp_path, monkeypatch):
    """Hides the real toolkits. Returns a function that creates a stub at a `SEARCH_ORDER` entry."""
    roots = {location: tmp_path / location for location in SEARCH_ORDER}
    roots["wheel"] = tmp_path / "site/nvidia/cu13"
    dist_info = tmp_path / "site/nvidia_cuda_nvcc-13.2.0.dist-info"
    find_distributions = metadata.distributions
    monkeypatch.setattr(
        metadata,
        "distributions",
        lambda name: find_distributions(name=name, path=[str(dist_info.parent)]),
    )
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setattr(toolchain, "DEFAULT_CUDA_HOME", roots["default"])
    monkeypatch.setenv("PATH", str(roots["PATH"] / "bin"))
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.setenv(variable, str(roots[variable]))

    def install(location, version):
        nvcc = roots[location] / "bin/nvcc"
        nvcc.parent.mkdir(parents=True)
        nvcc.write_text(
            f'#!/bin/sh\n[ "$1" = --version ] && echo "release {version}, V" || echo sm_75 sm_90\n'
        )
        nvcc.chmod(0o755)
        if location == "wheel":
            dist_info.mkdir()
            (dist_info / "METADATA").write_text("Name: nvidia-cuda-nvcc\n")
        return roots[location]

    return install


@pytest.mark.parametrize("index", range(len(SEARCH_ORDER)), ids=SEARCH_ORDER)
def test_find_cuda_toolkit_returns_first_with_torchs_major_version(install_toolkit, index):
    for location in SEARCH_ORDER[:index]:
        install_toolkit(location, "12.8")
    roots = [install_toolkit(location, "13.0") for location in SEARCH_ORDER[index:]]
    assert toolchain.find_cuda_toolkit() == toolchain.CudaToolkit(roots[0], "13.0", (75, 90))


@pytest.mark.parametrize(
    ("requirements", "version"),
    [(["cuda-toolkit[cudart]==13.2.2; platform_system == 'Linux'"], "13.2.2"), ([], "13.2.*")],
)
def test_missing_toolkit_error_names_pip_command(
    install_toolkit, monkeypatch, requirements, version
):
    monkeypatch.setattr(metadata, "requires", lambda name: requirements)
    root = install_toolkit("PATH", "12.8")
    with pytest.raises(BuildError) as error:
        toolchain.find_cuda_toolkit()
    assert f"{root} has CUDA 12.8" in str(error.value)
    assert "CUDA_HOME has no working bin/nvcc" in str(error.value)
    assert f'pip install "cuda-toolkit[cccl,nvcc]=={version}"' in str(error.value)


@pytest.mark.parametrize(
    ("cuda_version", "message"),
    [("12.6", r"Install the CUDA 12\.6 toolkit.*CUDA_HOME"), (None, "no CUDA support")],
)
def test_find_cuda_toolkit_for_other_torch_builds_raises(
    install_toolkit, monkeypatch, cuda_version, message
):
    install_toolkit("default", "13.0")
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    with pytest.raises(BuildError, match=message):
        toolchain.find_cuda_toolkit()


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (["8.0", "12.0"], ["compute_120,code=sm_120", "compute_80,code=sm_80"]),
        (["12.1", "13.0"], ["compute_120,code=compute_120"]),
        (["9.0", "10.7"], ["compute_90,code=compute_90", "compute_90,code=sm_90"]),
    ],
)
def test_gencode_flags_use_ptx_for_unknown_architectures(targets, expected):
    assert TOOLKIT.get_gencode_flags(targets) == [f"-gencode=arch={flag}" for flag in expected]


def test_gencode_flags_for_obsolete_architecture_raises():
    with pytest.raises(BuildError, match=r"CUDA 13\.0 cannot compile for .* 7\.0.*older CUDA"):
        TOOLKIT.get_gencode_flags(["7.0", "9.0"])


def test_find_cxx_compiler_on_windows_raises(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(BuildError, match="WSL"):
        patch.setattr(sys, "platform", "win32")
        toolchain.find_cxx_compiler()


@pytest.mark.parametrize(
    ("device_type", "line", "hint"),
    [
        ("cuda", "host_config.h:137:2: error: #error -- unsupported GNU version!", "Set CC to a g"),
        ("cuda", "nvcc fatal   : Failed to preprocess host compiler properties", "Set CC to a g"),
        ("cuda", "math.h(83): error: exception specification is incompatible", "CUDA_HOME"),
        ("cpu", "c++: fatal error: Killed signal terminated program cc1plus", "MAX_JOBS=1"),
        ("cpu", "fatal error: error writing to /tmp/cc.s: No space left on device", "TMPDIR"),
        ("cpu", "c++: error: unrecognized command line option '-std=c++20'", "CXX"),
    ],
)
def test_parse_build_log_names_cause_and_remedy(tmp_path, device_type, line, hint):
    log_path = tmp_path / "build.log"
    log_path.write_text(f"[1/2] compiling\n{line}\nRuntimeError: Error building extension\n")
    message = str(parse_build_log(log_path, device_type))
    assert message.startswith(line)
    assert hint in message.removeprefix(line)
    assert message.endswith(str(log_path))
