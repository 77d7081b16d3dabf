"""The build's exception, and a hint for each class of compiler failure."""

import re
from pathlib import Path

CXX_HINT = "Install a C++ compiler that supports C++20 (g++ or clang++), or set CXX to one"

_ERROR_LINE = re.compile(r"error:|fatal|not found|cannot find|No space|^[\w.]+Error: ")
_HINTS_BY_LOG_PATTERN = {
    r"No space left": "Free disk space, or set TAR_EXT_CACHE and TMPDIR to another disk",
    r"Killed|out of memory|memory exhausted": "Set MAX_JOBS=1 to compile with less memory",
    r"unsupported (GNU|clang) version|host compiler": (
        "Set CC to a g++ that this nvcc supports, such as CC=g++-13"
    ),
}
_DEFAULT_HINTS = {
    "cpu": CXX_HINT,
    "cuda": "Set CC to another version of g++, or CUDA_HOME to another CUDA toolkit",
}


class BuildError(RuntimeError):
    """The kernels could not be compiled or loaded, or they failed a self-test."""


def parse_build_log(log_path: Path, device_type: str) -> BuildError:
    """Returns an exception with the log's first error, a hint and `log_path`."""
    log = log_path.read_text(errors="replace")
    error_lines = filter(_ERROR_LINE.search, log.splitlines())
    cause = next(error_lines, "the compiler failed").strip().rstrip(".")[:300]
    hints = (hint for pattern, hint in _HINTS_BY_LOG_PATTERN.items() if re.search(pattern, log))
    hint = next(hints, _DEFAULT_HINTS[device_type])
    return BuildError(f"{cause}. {hint}. The log is {log_path}")
