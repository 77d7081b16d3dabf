from dataclasses import replace

import pytest
import torch

from tar_ext.native.build_config import get_cpu_build_config


@pytest.fixture
def minimal_build_config(tmp_path, monkeypatch):
    """A configuration that compiles in a fraction of a second, with an empty cache."""
    monkeypatch.setenv("TAR_EXT_CACHE", str(tmp_path / "cache"))
    directory = tmp_path / "source" / "minimal"
    directory.mkdir(parents=True)
    (directory / "minimal.h").write_text("#define VALUE 1\n")
    (directory / "minimal.cpp").write_text('#include "minimal/minimal.h"\nint value = VALUE;\n')
    (directory / "minimal.cu").write_text("__global__ void kernel(int* out) { *out = 1; }\n")
    return replace(get_cpu_build_config(), root=directory.parent)


@pytest.fixture
def set_visible_gpus(monkeypatch):
    """Makes torch report GPUs with the given compute capabilities, such as `(9, 0)`."""

    def set_gpus(*capabilities):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(
            torch.cuda,
            "get_device_capability",
            lambda device: capabilities[device if isinstance(device, int) else 0],
        )

    return set_gpus
