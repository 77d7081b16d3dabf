import errno
import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from filelock import FileLock

from experiment_cases import ALL_METHODS, SMALL_GAT, SMALL_GCN, remove_durations
from tar_ext.errors import InputError
from tar_ext.experiments import (
    Neighbours,
    RandomWalks,
    Settings,
    load_model,
    load_recommendations,
    run,
    runs,
)
from tar_ext.experiments.trainer import Trainer
from tar_ext.methods import ERM, TAR, Stable

SETTINGS = Settings(ERM(), SMALL_GCN, epochs=2)


@pytest.fixture
def run_path(task, tmp_path):
    """The directory of a finished run."""
    run(task, SETTINGS, folder=tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("method", "sampler"),
    [
        *((method, None) for method in ALL_METHODS),
        (TAR(edge_drop=0.2, feature_mask=0.2), None),
        (Stable(redraw=True), None),
        (TAR(refresh=3), RandomWalks(100, batches=2, coverage=5)),
        (TAR(refresh=3, neighbours=2), Neighbours(150)),
    ],
    ids=lambda value: getattr(value, "name", "full-batch"),
)
def test_interrupted_run_resumes_to_same_result(
    task, device, tmp_path, monkeypatch, method, sampler
):
    settings = Settings(method, replace(SMALL_GAT, name="polynormer"), epochs=8, sampler=sampler)
    train = partial(run, task, settings, device=device)
    expected = remove_durations(train(seeds=2))
    original_run_epoch = Trainer.run_epoch
    call_count = 0

    def run_epoch_or_interrupt(trainer):
        nonlocal call_count
        call_count += 1
        if call_count == 14:  # the sixth epoch of the second seed
            raise KeyboardInterrupt
        return original_run_epoch(trainer)

    monkeypatch.setattr(runs, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(Trainer, "run_epoch", run_epoch_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(seeds=2, folder=tmp_path)

    assert remove_durations(train(seeds=2, folder=tmp_path)) == expected
    assert call_count == 2 * 8 + 1
    # Requesting fewer seeds does not remove finished ones from the result.
    assert remove_durations(train(seeds=1, folder=tmp_path)) == expected


def test_full_disk_raises_with_path_and_preserves_results(task, run_path):
    def raise_disk_full(file_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = (run_path / "results.json").read_bytes()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", raise_disk_full)
        with pytest.raises(OSError, match=r"space.*best\.pt"):
            run(task, SETTINGS, seeds=2, folder=run_path)

    assert (run_path / "results.json").read_bytes() == expected
    assert list(run_path.rglob("*.partial")) == []
    assert len(run(task, SETTINGS, seeds=2, folder=run_path)["seeds"]) == 2


def test_run_returns_content_of_results_json(task, tmp_path):
    report = run(task, SETTINGS, folder=tmp_path)
    assert json.loads((tmp_path / "results.json").read_text()) == report


def test_occupied_directory_raises_and_is_not_modified(task, run_path):
    def read_files():
        paths = run_path.parent.rglob("*.*")
        return {path: path.read_bytes() for path in paths if path.name != ".lock"}

    original_files = read_files()
    modified_task = replace(task, data=task.data.clone())
    modified_task.data.x[0, 0] += 1

    message = r"holds another run \(settings.lr: stored 0.01, requested 0.5\)"
    with pytest.raises(FileExistsError, match=message):
        run(task, replace(SETTINGS, lr=0.5), folder=run_path)
    with pytest.raises(FileExistsError, match=r"holds another run \(data.sha256"):
        run(modified_task, SETTINGS, folder=run_path)
    with pytest.raises(FileExistsError, match="not a run directory"):
        run(task, SETTINGS, folder=run_path.parent)
    with FileLock(run_path / ".lock"), pytest.raises(FileExistsError, match="another process"):
        run(task, SETTINGS, folder=run_path)
    assert read_files() == original_files


def test_corrupt_checkpoint_raises(run_path):
    path = run_path / "seed-0/best.pt"
    content = path.read_bytes()
    middle = len(content) // 2
    truncated = content[:middle]
    overwritten = content[:middle] + bytes(300) + content[middle + 300 :]
    for corrupt_content in (truncated, overwritten, b""):
        path.write_bytes(corrupt_content)
        with pytest.raises(InputError, match=r"best\.pt is corrupt"):
            load_model(run_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"model": SMALL_GCN}, "other than tensors"),
        ({"format": 3}, "format 3.*upgrade"),
        ({"model": {}}, "no 'format' key"),
    ],
)
def test_unsupported_checkpoint_raises(run_path, content, message):
    torch.save(content, run_path / "seed-0/best.pt")
    with pytest.raises(InputError, match=message):
        load_model(run_path)


@pytest.mark.parametrize("corruption", ["delete", "truncate", "overwrite"])
@pytest.mark.parametrize("file_name", ["best.pt", "nodes.csv", "result.json", "checksums.json"])
def test_run_rebuilds_missing_or_corrupt_file(task, run_path, has_polars, file_name, corruption):
    if not has_polars:
        pytest.skip("requires Polars")
    original_report = json.loads((run_path / "results.json").read_text())
    expected_table = (run_path / "seed-0/nodes.csv").read_bytes()
    expected_state = load_model(run_path).state_dict()
    path = run_path / "seed-0" / file_name
    content = path.read_bytes()
    middle = len(content) // 2
    path.unlink()
    if corruption != "delete":
        tail = bytes(20) + content[middle + 20 :] if corruption == "overwrite" else b""
        path.write_bytes(content[:middle] + tail)

    # Seed 0 is rebuilt although it is not requested, because the result covers it.
    report = run(task, SETTINGS, first_seed=1, folder=run_path)

    assert remove_durations(report)[:1] == remove_durations(original_report)
    was_retrained = report["seeds"][0]["seconds"] != original_report["seeds"][0]["seconds"]
    assert was_retrained == (file_name in ("best.pt", "result.json"))
    assert (run_path / "seed-0/nodes.csv").read_bytes() == expected_table
    torch.testing.assert_close(load_model(run_path).state_dict(), expected_state)
    expects_backup = file_name == "nodes.csv" and corruption != "delete"
    assert (run_path / "seed-0/nodes.csv.bak").exists() == expects_backup


def test_run_restarts_seed_with_corrupt_progress(task, tmp_path):
    with pytest.raises(TimeoutError):
        run(task, SETTINGS, folder=tmp_path, deadline=0)
    (tmp_path / "seed-0/progress.pt").write_bytes(b"PK")
    with pytest.warns(UserWarning, match=r"progress\.pt is missing or corrupt"):
        report = run(task, SETTINGS, folder=tmp_path)
    assert remove_durations(report) == remove_durations(run(task, SETTINGS))


def test_run_does_not_replace_file_of_newer_format(task, run_path):
    (run_path / "seed-0/result.json").write_text('{"format": 3}')
    with pytest.raises(InputError, match="upgrade"):
        run(task, SETTINGS, folder=run_path)


def test_config_with_missing_keys_raises(task, run_path):
    (run_path / "run.json").write_text('{"format": 1}')
    with pytest.raises(InputError, match=r"\.json is corrupt"):
        run(task, SETTINGS, folder=run_path)


def test_load_recommendations_of_node_run_raises(run_path):
    with pytest.raises(InputError, match="open it with load_model"):
        load_recommendations(run_path)
