import itertools

import numpy as np

from download_fixtures import list_files
from tar_ext.datasets.storage import load_cached_array


def test_load_cached_array_recomputes_only_without_valid_entry(tmp_path, monkeypatch):
    source_path = tmp_path / "raw"
    counter = itertools.count()

    def load():
        return int(load_cached_array("count", [source_path], lambda: np.array(next(counter))))

    source_path.write_text("a")
    assert [load(), load()] == [0, 0]
    [cache_path] = list_files(tmp_path / "cache")
    cache_path.write_bytes(cache_path.read_bytes()[:-30])
    assert [load(), load()] == [1, 1]
    source_path.write_text("b")
    assert load() == 2
    monkeypatch.setenv("TAR_EXT_CACHE", str(source_path / "unwritable"))
    assert [load(), load()] == [3, 4]
