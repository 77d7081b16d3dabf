"""The state of one device type's shared library in this process."""

import contextlib
import threading
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from tar_ext.native.build_config import BuildConfig
from tar_ext.native.cache import get_or_build_library
from tar_ext.native.errors import BuildError

# Calls one operator's CUDA kernels directly, never through `use_kernels`, and raises RuntimeError
# if they disagree with the operator's reference.
type SelfTest = Callable[[torch.device], None]


class KernelLibrary:
    """Builds and loads a library at most once, and runs each self-test at most once.

    Attributes:
        enabled: the self-tests whose operators may use the library. It contains `None`, which
            stands for operators without a self-test, as soon as the library is loaded.
    """

    def __init__(self, device_type: str, get_build_config: Callable[[], BuildConfig]) -> None:
        self.device_type = device_type
        self.get_build_config = get_build_config
        self.enabled: set[SelfTest | None] = set()
        self._load_result: Path | BuildError | None = None
        self._self_test_errors: dict[SelfTest, BuildError] = {}
        self._reported_errors: set[BuildError] = set()
        self._lock = threading.RLock()

    def load(self, device: torch.device, self_test: SelfTest | None = None) -> Path:
        """Returns the loaded library's path. Raises `BuildError` if it or `self_test` failed."""
        with self._lock:
            if self._load_result is None:
                self._load_result = self._build_and_load()
            if isinstance(self._load_result, BuildError):
                raise self._load_result.with_traceback(None)
            self.enabled.add(None)
            if self_test is not None and self_test not in self.enabled:
                if self.device_type == "cuda":
                    self._verify(self._load_result, device, self_test)
                self.enabled.add(self_test)
            return self._load_result

    def try_load(self, device: torch.device, self_test: SelfTest | None = None) -> bool:
        """Returns whether `load` succeeds, and warns once about each failure."""
        with self._lock:
            try:
                self.load(device, self_test)
            except BuildError as error:
                if error not in self._reported_errors:
                    self._reported_errors.add(error)
                    message = f"{error}. Using the slower PyTorch reference instead."
                    warnings.warn(message, stacklevel=3)
                return False
            return True

    def _build_and_load(self) -> Path | BuildError:
        prefix = f"tar_ext has no {self.device_type.upper()} kernels"
        try:
            path = get_or_build_library(self.get_build_config())
        except (BuildError, OSError) as error:
            return BuildError(f"{prefix}: {error}")
        try:
            torch.ops.load_library(str(path))
        except OSError as error:
            return BuildError(
                f"{prefix}: {error.__cause__ or error}. Delete {path.parent} to rebuild them, or "
                "set TAR_EXT_CACHE to another file system if this one is mounted noexec"
            )
        return path

    def _verify(self, path: Path, device: torch.device, self_test: SelfTest) -> None:
        """Runs `self_test`, unless it has passed on this GPU architecture in any process."""
        if self_test in self._self_test_errors:
            raise self._self_test_errors[self_test].with_traceback(None)
        major, minor = torch.cuda.get_device_capability(device)
        marker = path.with_suffix(f".passed.{self_test.__name__}.sm_{major}{minor}")
        if marker.exists():
            return
        try:
            self_test(device)
        except torch.OutOfMemoryError:
            raise  # no evidence about the kernels, so the next call tries again
        except RuntimeError as error:
            self._self_test_errors[self_test] = BuildError(
                "tar_ext has no CUDA kernels for one operator: they failed their check "
                f"({self_test.__name__}: {error}). Delete {path.parent}, which contains build.log, "
                "and set CUDA_HOME to another toolkit"
            )
            raise self._self_test_errors[self_test] from error
        with contextlib.suppress(OSError):  # with a read-only cache, every process runs the test
            marker.touch()
