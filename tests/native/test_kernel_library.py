"""`use_kernels` and the self-tests' bookkeeping. tests/emulated runs the real self-tests."""

import hashlib
from collections import Counter
from dataclasses import replace

import pytest
import torch

from tar_ext import native, system_info
from tar_ext.native import cache

CPU = torch.device("cpu")
CUDA = torch.device("cuda")


@pytest.fixture
def reset_cuda_library(cpu_library, monkeypatch, set_visible_gpus):
    """Installs a new CUDA `KernelLibrary`, as a new process has. It loads a cached empty file."""
    config = replace(native.LIBRARIES["cpu"].get_build_config(), targets=("stub",))

    def reset(capability=(9, 0)):
        set_visible_gpus(capability)
        monkeypatch.setitem(native.LIBRARIES, "cuda", native.KernelLibrary("cuda", lambda: config))

    directory = cache.get_build_directory(config)
    directory.mkdir(parents=True)
    (directory / f"{hashlib.sha256().hexdigest()[:20]}.so").touch()
    monkeypatch.setattr(torch.ops, "load_library", lambda path: None)
    reset()
    return reset


@pytest.fixture(autouse=True)
def _use_private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TAR_EXT_CACHE", str(tmp_path))
    monkeypatch.setenv("TAR_EXT_BACKEND", "auto")


class SelfTests:
    def __init__(self):
        self.call_counts = Counter()

    def verify_correct(self, device):
        self.call_counts["correct"] += 1

    def verify_incorrect(self, device):
        self.call_counts["incorrect"] += 1
        raise RuntimeError("off by 0.3")


@pytest.mark.parametrize("failure_first", [False, True])
def test_failed_self_test_disables_only_its_operator(
    reset_cuda_library, monkeypatch, failure_first
):
    tests = SelfTests()
    expected = [(tests.verify_correct, True), (tests.verify_incorrect, False)]
    if failure_first:
        expected.reverse()
    with pytest.warns(UserWarning, match="they failed their check.*off by 0.3") as warnings:
        actual = [(test, native.use_kernels(CUDA, test)) for test, _ in expected * 2]
    assert actual == expected * 2
    assert len(warnings) == 1
    assert tests.call_counts == {"correct": 1, "incorrect": 1}
    monkeypatch.setenv("TAR_EXT_BACKEND", "native")
    with pytest.raises(native.BuildError, match="verify_incorrect"):
        native.use_kernels(CUDA, tests.verify_incorrect)


def test_passed_self_test_is_cached_per_architecture(reset_cuda_library):
    tests = SelfTests()
    for capability, expected_count in [((9, 0), 1), ((9, 0), 1), ((8, 0), 2)]:
        reset_cuda_library(capability)
        assert native.use_kernels(CUDA, tests.verify_correct)
        assert tests.call_counts["correct"] == expected_count


def test_failed_self_test_runs_again_in_new_process(reset_cuda_library):
    tests = SelfTests()
    for _ in range(2):
        reset_cuda_library()
        with pytest.raises(native.BuildError):
            native.load(CUDA, tests.verify_incorrect)
    assert tests.call_counts["incorrect"] == 2


def test_out_of_memory_in_self_test_is_retried(reset_cuda_library):
    errors = [torch.OutOfMemoryError()]

    def verify_operator(device):
        if errors:
            raise errors.pop()

    with pytest.raises(torch.OutOfMemoryError):
        native.use_kernels(CUDA, verify_operator)
    assert native.use_kernels(CUDA, verify_operator)


def test_self_test_is_ignored_on_cpu(cpu_library):
    assert native.use_kernels(CPU, SelfTests().verify_incorrect)


def test_doctor_reports_each_self_test(reset_cuda_library, monkeypatch):
    tests = SelfTests()
    table = {"attention": tests.verify_incorrect, "flow": tests.verify_correct}
    monkeypatch.setattr(system_info, "SELF_TESTS", table)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "stub")
    report = system_info.describe_installation(build=False)["kernels"]["cuda"]
    assert report["status"] == "failed"
    assert report["self_tests"]["flow"] == "passed"
    assert "off by 0.3" in report["self_tests"]["attention"]


def test_build_error_raises_with_native_backend(monkeypatch):
    library = native.KernelLibrary("cpu", native.LIBRARIES["cpu"].get_build_config)
    monkeypatch.setitem(native.LIBRARIES, "cpu", library)
    monkeypatch.setenv("CXX", "/missing/c++")
    monkeypatch.setenv("TAR_EXT_BACKEND", "native")
    with pytest.raises(native.BuildError, match=r"no CPU kernels.*/missing/c\+\+"):
        native.use_kernels(CPU)


def test_unloadable_library_raises(reset_cuda_library, monkeypatch):
    monkeypatch.delattr(torch.ops, "load_library")  # restores the method
    with pytest.raises(native.BuildError, match=r"no CUDA kernels.*Delete .*stub"):
        native.load(CUDA)


def test_device_without_kernels_uses_reference(monkeypatch):
    assert not native.use_kernels(torch.device("mps"))
    monkeypatch.setenv("TAR_EXT_BACKEND", "native")
    with pytest.raises(native.BuildError, match="no MPS kernels"):
        native.use_kernels(torch.device("mps"))


def test_rocm_uses_reference_without_build_or_warning(run_python, tmp_path):
    script = """
import torch
torch.version.cuda, torch.version.hip = None, "7.2"
import warnings
from tar_ext import native
warnings.simplefilter("error")
print(native.use_kernels(torch.device("cuda")))
native.load(torch.device("cuda"))
"""
    result = run_python("-c", script, check=False, TORCH_CUDA_ARCH_LIST="9.0")
    assert result.stdout == "False\n"
    assert "BuildError: tar_ext has no ROCm kernels" in result.stderr
    assert not list(tmp_path.iterdir())
