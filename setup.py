"""Ships the kernel sources, the benchmark suites and the study's results. Compiles nothing."""

from setuptools import find_packages, setup

RESOURCE_PACKAGES = {
    "tar_ext.csrc": "csrc",
    "tar_ext.benchmarks.kernels": "benchmarks/kernels",
    "tar_ext.benchmarks.results": "benchmarks/results",
}

setup(
    packages=[*find_packages(include=["tar_ext", "tar_ext.*"]), *RESOURCE_PACKAGES],
    package_dir=RESOURCE_PACKAGES,
    package_data={
        "tar_ext": ["py.typed"],
        "tar_ext.csrc": ["*/*"],
        "tar_ext.benchmarks.results": ["shift_*.json*"],
    },
    include_package_data=False,
)
