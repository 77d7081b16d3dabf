import os
import subprocess
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tar_ext import native
from tar_ext.settings import get_cache_directory

ROOT = Path(__file__).parents[1]
PYG_LAYERS_UNAVAILABLE = sys.version_info >= (3, 15)
PYG_SKIP_REASON = "PyG cannot construct its MessagePassing layers on Python 3.15"
# These run first, so that no xdist worker is idle at the end while another one compiles.
SLOW_TEST_PREFIXES = (
    "tests/native/test_cuda_build.py",
    "tests/integration/test_processes.py",
    "tests/native/test_vector_widths.py",
    "tests/integration/test_project.py",
    "tests/emulated/",
)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--other-torch", help="a directory that contains another version of torch")
    parser.addoption(
        "--require-tools", action="store_true", help="fail instead of skipping if a tool is missing"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Runs the suite on all cores, unless the command names test files or sets `-n`."""
    if not config.pluginmanager.hasplugin("xdist") or hasattr(config, "workerinput"):
        return
    if config.option.numprocesses is None and not config.option.file_or_dir:
        config.option.numprocesses = "logical"
        config.option.maxprocesses = 8
        config.option.dist = "worksteal"
    # Spinning OpenMP threads would take the cores from the other workers.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_collection_modifyitems(items):
    def get_priority(item):
        matches = [item.nodeid.startswith(prefix) for prefix in SLOW_TEST_PREFIXES]
        return matches.index(True) if any(matches) else len(matches)

    items.sort(key=get_priority)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("requires a GPU")
    if item.get_closest_marker("requires_pyg_layers") and PYG_LAYERS_UNAVAILABLE:
        pytest.skip(PYG_SKIP_REASON)
    return (yield from skip_on_pyg_layer_error())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from skip_on_pyg_layer_error())


def skip_on_pyg_layer_error():
    """Skips a test that fails to construct one of PyG's layers in this process.

    A test that does so in a subprocess needs the `requires_pyg_layers` marker.
    """
    try:
        return (yield)
    except Exception as error:
        if PYG_LAYERS_UNAVAILABLE and is_pyg_layer_error(error):
            pytest.skip(PYG_SKIP_REASON)
        raise


def is_pyg_layer_error(error):
    """Whether `MessagePassing.__init__` raised `error`, for a caller outside the package."""
    if error is None:
        return False
    caller_path = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_qualname == "MessagePassing.__init__":
            return not caller_path.is_relative_to(ROOT / "tar_ext")
        if not frame.f_globals.get("__name__", "").startswith("torch_geometric"):
            caller_path = Path(frame.f_code.co_filename)
    return is_pyg_layer_error(error.__context__)  # as when `pytest.raises` expects another message


@pytest.fixture(scope="session")
def require_tool(request):
    """Returns its first argument if that is true, and otherwise skips or fails the test."""
    abort = pytest.fail if request.config.getoption("require_tools") else pytest.skip

    def require(tool, description):
        if not tool:
            abort(f"requires {description}")
        return tool

    return require


@pytest.fixture(scope="session", autouse=True)
def _disable_fallback():
    """With a fallback, a failed build would make the tests compare the reference with itself."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TAR_EXT_BACKEND", "native")
        yield


@pytest.fixture(scope="session")
def shared_directory(request, tmp_path_factory):
    """A temporary directory that all xdist workers of this run share."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if hasattr(request.config, "workerinput") else base_directory


@pytest.fixture(scope="session", autouse=True)
def session_cache(shared_directory):
    """Sets TAR_EXT_CACHE to a directory that contains no data set arrays from earlier runs.

    It links to the user's compiled kernels, whose cache key includes their sources and flags.
    """
    kernel_directory = get_cache_directory() / "kernels"
    directory = shared_directory / "session_cache"
    directory.mkdir(exist_ok=True)
    with suppress(OSError):  # the user's cache is read-only, or another worker created the link
        kernel_directory.mkdir(parents=True, exist_ok=True)
        (directory / "kernels").symlink_to(kernel_directory, target_is_directory=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TAR_EXT_CACHE", str(directory))
        yield directory


@pytest.fixture(scope="session")
def cpu_library():
    """Loads the CPU kernels, for tests that call `torch.ops.tar_ext` directly. Returns the path."""
    return native.load(torch.device("cpu"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param, 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(params=["native", "reference"])
def backend(request, monkeypatch):
    monkeypatch.setenv("TAR_EXT_BACKEND", request.param)
    return request.param


@pytest.fixture
def set_num_threads():
    """Sets torch's thread count until the test ends."""
    original_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_count)


@pytest.fixture(scope="session")
def run_python():
    """Runs a new interpreter that imports this checkout.

    Extra keywords set environment variables, and `None` unsets one. With `wait=False` it returns
    the `Popen` object of a new process group.
    """

    def run(*arguments, wait=True, check=True, cwd=None, **variables):
        environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env={name: str(value) for name, value in environment.items() if value is not None},
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=not wait,
        )
        if not wait:
            return process
        stdout, stderr = process.communicate(timeout=600)
        if check:
            assert process.returncode == 0, stderr
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    return run
