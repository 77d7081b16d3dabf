import shutil
import sys
from functools import partial

import pytest
from filelock import FileLock

from emulation import Emulator, build_library
from tar_ext.native.build_config import SOURCE_ROOT


@pytest.fixture(scope="session")
def _require_gcc_on_linux(require_tool):
    require_tool(sys.platform == "linux" and shutil.which("g++"), "g++ on Linux")


@pytest.fixture(scope="session")
def emulator(_require_gcc_on_linux, shared_directory, tmp_path_factory):
    library_path = shared_directory / "emulated.so"
    # -O0 compiles faster, but the flow's tests have hubs with up to 70,000 edges.
    flags_by_source = {
        source: ["-O1" if source.parent.name == "flow" else "-O0", "-fsanitize=address,undefined"]
        for source in sorted(SOURCE_ROOT.glob("*/*.cu"))
    }
    directory = tmp_path_factory.mktemp("emulated")

    def get_or_build_library():
        with FileLock(shared_directory / "emulated.lock"):
            if not library_path.exists():
                build_library(flags_by_source, directory).replace(library_path)
        return library_path

    with Emulator(get_or_build_library, directory / "output") as instance:
        yield instance


def replace_once(path, original, replacement):
    assert path.read_text().count(original) == 1
    path.write_text(path.read_text().replace(original, replacement))


@pytest.fixture
def mutant(_require_gcc_on_linux, tmp_path):
    """Builds an emulator from a copy of the sources in which one string is replaced.

    `operators` is a space-separated list of the directories in csrc/ to compile.
    """

    def build_mutant(operators, source_path, original, replacement):
        root = shutil.copytree(SOURCE_ROOT, tmp_path / "csrc")
        replace_once(root / source_path, original, replacement)
        # Omitting the half-precision kernels, which no mutant calls, halves the build time.
        replace_once(root / "common/half.h", "std::is_same_v<scalar_t, float>", "false")
        sources = [tmp_path / f"csrc/{name}/{name}_cuda.cu" for name in operators.split()]
        # No mutant's test expects a report from UBSan.
        flags_by_source = {source: ["-O0", "-fsanitize=address"] for source in sources}
        return Emulator(partial(build_library, flags_by_source, tmp_path), tmp_path / "output")

    return build_mutant
