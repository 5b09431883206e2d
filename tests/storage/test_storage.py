import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from faceprobe.runs.results import read_csv, write_csv
from faceprobe.storage.atomic import write_atomically
from faceprobe.storage.cache import Cache


def test_failed_write_leaves_only_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(ZeroDivisionError), write_atomically(tmp_path / "a") as partial:
        partial.write_text(f"{partial.write_text('half') / 0}")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_trim_evicts_oldest_entries_and_no_user_file(tmp_path):
    cache = Cache(tmp_path)
    (tmp_path / "ab").mkdir()
    (tmp_path / "ab" / "thesis.npy").write_bytes(bytes(99_999))
    keys = [cache.make_key(str(index) * 32) for index in range(4)]
    for age, key in enumerate(keys):
        cache.write_array(key, np.zeros(10_000, np.uint8))
        os.utime(next(tmp_path.rglob(f"{key}*")), (1000 - age, 1000 - age))
    Cache(tmp_path, limit_gb=2.5e-5).enforce_limit()
    assert [cache.read_array(key) is not None for key in keys] == [True, True, False, False]
    assert (tmp_path / "ab" / "thesis.npy").exists()


def test_entry_above_the_limit_evicts_nothing(tmp_path):
    cache = Cache(tmp_path, limit_gb=1e-5)
    cache.write_json("a" * 32, [1])
    with cache.create_matrix("b" * 32, (100, 100)) as matrix:
        matrix[:] = 1
    cache.write_array("c" * 32, np.zeros(10_000))
    assert cache.read_json("a" * 32) == [1]
    assert matrix.sum() == 1e4
    assert cache.map_matrix("b" * 32, 100) is None


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_error_names_the_target_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("full").symlink_to("/dev/full")
    monkeypatch.setattr("faceprobe.storage.atomic.make_partial_path", lambda _: Path("full"))
    with pytest.raises(OSError, match=r"No space left on device: 'scores\.csv'"):
        write_csv(Path("scores.csv"), pd.DataFrame({"value": [1.0]}))


def test_csv_escapes_formulas_and_round_trips(tmp_path):
    names = ["=1+1", "+x", "-2+3", "@a", "'=b", "007", "NA", "a,b", "'t Hooft"]
    write_csv(tmp_path / "a.csv", pd.DataFrame({"identity": names, "value": -1.5}))
    assert not any(line[0] in "=+-@" for line in (tmp_path / "a.csv").read_text().splitlines())
    assert read_csv(tmp_path / "a.csv").to_dict("list") == {"identity": names, "value": [-1.5] * 9}
