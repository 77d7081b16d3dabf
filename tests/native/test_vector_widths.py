"""The CPU kernels at the vector widths of other machines: scalar, NEON and AVX-512."""

import platform
import subprocess
from pathlib import Path

import pytest
import torch

from tar_ext.native.build_config import SOURCE_ROOT, get_cpu_build_config

TESTS_DIRECTORY = Path(__file__).parents[1]
# Takes the number of lanes, followed by pytest's arguments.
RUN_TESTS_SCRIPT = """
import dataclasses, sys
import pytest, torch
from tar_ext import native

num_lanes = int(sys.argv[1])
library = native.LIBRARIES["cpu"]
config = library.get_build_config()
flags = (*config.flags, f"-DTAR_EXT_LANES={num_lanes}", "-O1")
library.get_build_config = lambda: dataclasses.replace(config, flags=flags)
exit_code = pytest.main(["-q", "-p", "no:cacheprovider", "-m", "not gpu", *sys.argv[2:]])
assert exit_code == 0
assert torch.ops.tar_ext.cpu_lanes() == num_lanes
"""


@pytest.mark.parametrize("num_lanes", [1, 4, 16])
def test_kernels_match_reference_at_vector_width(run_python, num_lanes):
    process = run_python(
        "-c",
        RUN_TESTS_SCRIPT,
        num_lanes,
        "-k",
        "kernels_match or for_any_shape",
        TESTS_DIRECTORY / "ops",
        TESTS_DIRECTORY / "nn",
        check=False,
        PYTEST_ADDOPTS=None,  # xdist workers would not inherit the build flags
    )
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="requires an x86 compiler")
@pytest.mark.parametrize("capability", ["DEFAULT", "AVX512"])
def test_cpu_sources_compile_without_warnings(capability):
    config = get_cpu_build_config(capability)
    command = ["c++", "-std=c++17", *config.flags, "-fsyntax-only", "-Wall", "-Wextra", "-Werror"]
    command += [f"-I{SOURCE_ROOT}", "-isystem", Path(torch.__file__).parent / "include"]
    process = subprocess.run([*command, *config.sources], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
