"""The files of a run, as docs/training.md describes them. Every write is atomic."""

import hashlib
import io
import json
import os
import pickle
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from filelock import FileLock, Timeout

from tar_ext import datasets
from tar_ext.errors import InputError
from tar_ext.experiments.migrations import NewerFormatError, check_format, migrate_content
from tar_ext.experiments.results import FORMAT, JsonObject, RunConfig, RunResult, SeedResult
from tar_ext.experiments.trainer import SeedArtifacts
from tar_ext.io.files import StrPath, atomic_write
from tar_ext.io.parsing import wrap_parse_errors
from tar_ext.system_info import describe_machine

_MAX_REPORTED_DIFFERENCES = 3
_SEED_DIRECTORY = re.compile(r"seed-(-?\d+)")


class RunDirectory:
    """Reads and writes one run's files. The directory need not exist before `lock` is called."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).expanduser()
        self._config_path = self.path / "run.json"

    def has_config(self) -> bool:
        return self._config_path.exists()

    def read_config(self) -> RunConfig:
        return _read_json(self._config_path, RunConfig.from_json)

    @contextmanager
    def lock(self, config: RunConfig) -> Iterator[None]:
        """Creates the directory if necessary, and excludes other processes from it.

        Raises:
            FileExistsError: it is locked, or contains a run with another config, or other files.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        has_files = any(not name.startswith(".") for name in os.listdir(self.path))
        if has_files and not self.has_config():
            raise FileExistsError(
                f"{self.path} contains files but is not a run directory; choose an empty directory"
            )
        try:
            acquired_lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise FileExistsError(
                f"{self.path} is locked by another process; wait for it, or choose another "
                "directory"
            ) from None
        with acquired_lock:
            if self.has_config():
                self._check_config(config)
            else:
                self.write_config(config)
            yield

    def write_config(self, config: RunConfig) -> None:
        """Writes `run.json`, which keeps the machine that started the run."""
        machine = _read_json(self._config_path, dict)["machine"] if self.has_config() else None
        write_json(self._config_path, config.to_json() | {"machine": machine or describe_machine()})

    def read_progress(self, seed: int) -> dict[str, Any] | None:
        """Returns the trainer's state for an unfinished seed, or None if it has no valid one."""
        path = self._get_seed_path(seed, "progress.pt")
        return _read_unless_corrupt(path, _read_tensors) if path.exists() else None

    def write_progress(self, seed: int, state: dict[str, Any]) -> None:
        _write_tensors(self._get_seed_path(seed, "progress.pt"), state)

    def read_best_checkpoint(self, seed: int) -> dict[str, Any]:
        """Returns the `SeedArtifacts.checkpoint` of a finished seed."""
        path = self._get_seed_path(seed, "best.pt")
        if not path.exists():
            raise FileNotFoundError(
                f"{path} does not exist; repeat the run's training command to train seed {seed}"
            )
        return _read_tensors(path)

    def list_finished_seeds(self) -> list[int]:
        """Returns the seeds that have a result or a model, whatever the state of their files."""
        return sorted({*self._list_seeds_with("result.json"), *self._list_seeds_with("best.pt")})

    def read_seed_result(self, seed: int) -> SeedResult | None:
        """Returns the result of a seed, or None unless `result.json` and `best.pt` are valid."""
        path = self._get_seed_path(seed, "result.json")
        if not path.exists():
            return None
        result = _read_unless_corrupt(path, partial(_read_json, from_json=SeedResult.from_json))
        checkpoint_path = self._get_seed_path(seed, "best.pt")
        if result is None or _read_unless_corrupt(checkpoint_path, _read_tensors) is None:
            return None
        return result

    def find_first_cpu_loss(self) -> tuple[int, float] | None:
        """Returns a seed that one process trained on a CPU, and the loss of its first epoch."""
        for seed in self.list_finished_seeds():
            result = self.read_seed_result(seed)
            if result and result.history and (result.device, result.world_size) == ("cpu", 1):
                return seed, cast(float, result.history["loss"][0])
        if _read_json(self._config_path, dict)["machine"]["gpus"]:
            return None  # progress.pt does not record its device
        for seed in self._list_seeds_with("progress.pt"):
            state = self.read_progress(seed)
            if state is not None:
                return seed, state["history"][0]["loss"]
        return None

    def has_valid_tables(self, result: SeedResult) -> bool:
        """Whether the CSV files of a finished seed are those that were written."""
        seed = result.seed
        if result.format == 1:  # It has no checksums, and a single table.
            tables = [path.read_bytes() for path in self.path.glob(f"seed-{seed}/*.csv")]
            return any(table.endswith(b"\n") and b"\0" not in table for table in tables)
        try:
            checksums = json.loads(self._get_seed_path(seed, "checksums.json").read_bytes())
        except (FileNotFoundError, ValueError):
            return False
        return all(
            _compute_checksum(self._get_seed_path(seed, name)) == checksum
            for name, checksum in checksums.items()
        )

    def write_seed_result(self, result: SeedResult, artifacts: SeedArtifacts) -> None:
        seed = result.seed
        # result.json marks the seed as finished, so it is absent until the other files are written.
        self._get_seed_path(seed, "result.json").unlink(missing_ok=True)
        _write_tensors(self._get_seed_path(seed, "best.pt"), artifacts.checkpoint)
        self.write_tables(seed, artifacts)
        write_json(self._get_seed_path(seed, "result.json"), result.to_json())
        self._get_seed_path(seed, "progress.pt").unlink(missing_ok=True)

    def write_tables(self, seed: int, artifacts: SeedArtifacts) -> None:
        """Writes the CSV files. One that exists with other content is kept as `NAME.csv.bak`."""
        checksums = {}
        for name, columns in artifacts.tables.items():
            path = self._get_seed_path(seed, f"{name}.csv")
            previous_content = path.read_bytes() if path.exists() else None
            # The attribute is resolved lazily, so Polars is imported only here.
            datasets.write_table(path, columns)
            if previous_content and previous_content != path.read_bytes():
                backup_path = path.with_suffix(".csv.bak")
                with atomic_write(backup_path) as file:
                    file.write(previous_content)
                warnings.warn(
                    f"rebuilt {path}; its previous content is in {backup_path}", stacklevel=2
                )
            checksums[path.name] = _compute_checksum(path)
        write_json(self._get_seed_path(seed, "checksums.json"), checksums)

    def write_run_result(self, result: RunResult) -> None:
        write_json(self.path / "results.json", result.to_json())

    def write_record(self, file_name: str, content: JsonObject) -> None:
        """Writes a further JSON file of the run, with the format number."""
        write_json(self.path / file_name, {"format": FORMAT} | content)

    def read_record[Result](
        self, file_name: str, from_json: Callable[[JsonObject], Result]
    ) -> Result:
        return _read_json(self.path / file_name, from_json)

    def _list_seeds_with(self, file_name: str) -> list[int]:
        names = [path.parent.name for path in self.path.glob(f"seed-*/{file_name}")]
        return sorted(int(match[1]) for match in map(_SEED_DIRECTORY.fullmatch, names) if match)

    def _get_seed_path(self, seed: int, file_name: str) -> Path:
        return self.path / f"seed-{seed}" / file_name

    def _check_config(self, config: RunConfig) -> None:
        differences = self.read_config().find_differences(config)
        if differences:
            details = "; ".join(differences[:_MAX_REPORTED_DIFFERENCES])
            raise FileExistsError(
                f"{self.path} holds another run ({details}); choose another directory"
            )


def write_json(path: Path, content: JsonObject) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=1).encode() + b"\n")


def _read_json[Result](path: Path, from_json: Callable[[JsonObject], Result]) -> Result:
    with wrap_parse_errors(path):
        content = json.loads(path.read_bytes())
    check_format(content, path)
    with wrap_parse_errors(path):  # a key may be missing
        return from_json(migrate_content(content))


def _write_tensors(path: Path, content: dict[str, Any]) -> None:
    # Serialize in memory, because torch.save reports a full disk as an error of its zip writer.
    buffer = io.BytesIO()
    torch.save(content | {"format": FORMAT}, buffer)
    with atomic_write(path) as file:
        file.write(buffer.getbuffer())


def _read_tensors(path: Path) -> dict[str, Any]:
    with wrap_parse_errors(path):
        file = io.BytesIO(path.read_bytes())
        try:
            with zipfile.ZipFile(file) as archive:  # torch.load does not verify the checksums
                corrupt_member = archive.testzip()
        except (OSError, RuntimeError) as error:  # a corrupt header can ask for any decompressor
            raise ValueError(error) from None
        file.seek(0)
        if corrupt_member is not None:
            raise ValueError(f"the checksum of {corrupt_member} does not match")
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError):
            raise ValueError("it contains objects other than tensors and primitives") from None
    check_format(content, path)
    return migrate_content(content)


def _read_unless_corrupt[Result](path: Path, read: Callable[[Path], Result]) -> Result | None:
    try:
        return read(path)
    except NewerFormatError:
        raise
    except (InputError, FileNotFoundError):
        warnings.warn(f"{path} is missing or corrupt, so its seed is trained again", stacklevel=2)
        return None


def _compute_checksum(path: Path) -> str | None:
    if not path.exists():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
