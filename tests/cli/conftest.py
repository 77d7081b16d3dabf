import sys
import warnings

import pytest

from tar_ext import cli


@pytest.fixture
def run_cli(monkeypatch, capsys, tmp_path):
    """Runs `tar-ext` in this process, in an empty directory.

    The returned function returns standard output, or with `expect_failure` the error message.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())  # importing a custom method extends it
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)  # `main` replaces it

    def run(arguments, expect_failure=False):
        monkeypatch.setattr(sys, "argv", ["tar-ext", *arguments.split()])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        exit_code = exit_info.value.code
        output = capsys.readouterr()
        assert bool(exit_code) == expect_failure, (exit_code, output.err)
        return str(exit_code) if expect_failure else output.out

    return run
