"""The one pass over a packed set: its identities, its validation images and its cache."""

import importlib
import os
from pathlib import Path

import numpy as np
import pytest
from benchmarks.packing import encode_record, write_records
from threadpoolctl import threadpool_info, threadpool_limits

from faceprobe import UserError
from faceprobe.data import packed_scan
from faceprobe.data.packed import PackedDataset
from faceprobe.data.packed_splits import draw_validation_images
from faceprobe.data.preprocessing.illumination import Illumination
from faceprobe.data.sources.map_style import MapStyleReader
from faceprobe.data.sources.recordio import RecordIOReader
from faceprobe.storage.cache import Cache
from tests.data.packed_sets import PACKED_KINDS, encode_image, make_samples, write_dataset

both_kinds = pytest.mark.parametrize("kind", PACKED_KINDS)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "parts").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "parts")


@pytest.fixture
def scan_calls(monkeypatch):
    """Make new files cacheable at once, and return a list that grows with each pass."""
    calls, scan_samples = [], packed_scan._scan_samples
    monkeypatch.setattr("faceprobe.storage.digests.TIMESTAMP_RESOLUTION_SECONDS", -1)
    monkeypatch.setattr(
        packed_scan, "_scan_samples", lambda reader: calls.append(reader) or scan_samples(reader)
    )
    return calls


def load_reader(reader):
    return PackedDataset.load(reader, Illumination(), Cache(Path("cache")))


def load_written(kind, source_paths=None):
    if kind == "recordio":
        return load_reader(RecordIOReader(Path("set")))
    importlib.invalidate_caches()
    dataset = importlib.import_module("packed_files").Files("set")
    dataset.source_paths = source_paths
    return load_reader(MapStyleReader(dataset, "definition"))


def load_samples(kind, samples):
    write_dataset(kind, samples)
    return load_written(kind)


def draw_all(faces, seed=0, **options):
    return draw_validation_images(faces, seed, np.ones(len(faces), bool), **options)


@both_kinds
@pytest.mark.parametrize(
    "identities",
    [np.arange(40), np.arange(1, 41), np.arange(40) * 10 // 9, np.arange(40) * 9001],
    ids=["from_0", "from_1", "gaps", "sparse"],
)
def test_identities_come_from_the_labels(kind, identities):
    labels = np.tile(identities, 2)  # Two key ranges an identity.
    write_dataset(kind, make_samples(labels))
    Path("set/property").write_text("20,112,112")
    faces = load_written(kind)
    assert (len(faces.identities), faces.excluded) == (40, ())
    assert [int(faces.identities[label]) for label in faces.labels] == labels.tolist()


@pytest.mark.parametrize("first_key", [1, 2**24 + 1, 2**25 + 2, 2**25 + 3, 2**26 + 3])
def test_no_image_is_lost_to_the_rounded_key_in_the_header(first_key):
    end_key = first_key + 40
    records = [(0, encode_record([end_key, end_key + 40]))]
    for label, image in make_samples(range(40)):
        records.append((first_key + label, encode_record([label], image)))
        records.append((end_key + label, encode_record([first_key + label, first_key + label + 1])))
    faces = load_reader(RecordIOReader(write_records(Path("set"), records)))
    assert (len(faces), len(faces.identities), faces.excluded) == (40, 40, ())


def test_bad_last_records_are_excluded_with_their_reasons(monkeypatch):
    monkeypatch.setattr("faceprobe.data.sources.recordio.MAX_RECORD_BYTES", 10_000)
    image = encode_image(0)
    samples = [(0, image), (-1, image), (0.5, image), (np.nan, image), (1, b""), (1, bytes(10_000))]
    records = [(key, encode_record([label], data)) for key, (label, data) in enumerate(samples)]
    faces = load_reader(RecordIOReader(write_records(Path("set"), records)))
    reasons = [item.reason.partition(":")[0] for item in faces.excluded]
    assert reasons == [*["its label is not a non-negative integer"] * 3, "empty file", "too large"]


@both_kinds
def test_validation_is_drawn_by_label_from_a_shuffled_set(kind):
    faces = load_samples(kind, make_samples(np.random.default_rng(0).permutation(400) // 4))
    drawn = list(draw_all(faces))
    assert np.unique(faces.labels[drawn], return_counts=True)[1].tolist() == [2] * 10
    assert list(draw_all(faces)) == drawn != list(draw_all(faces, seed=1))


@both_kinds
@pytest.mark.parametrize("sizes", [[2] * 40, [1] * 60 + [2, 3], [100, 100]])
def test_every_validated_identity_keeps_a_training_image(kind, sizes):
    faces = load_samples(kind, make_samples(np.repeat(range(len(sizes)), sizes)))
    drawn = list(draw_all(faces))
    assert len(drawn) == len(faces) // 20
    assert set(np.delete(faces.labels, drawn)) == set(range(len(sizes)))


@both_kinds
def test_copies_of_a_validation_image_are_grouped_with_it(kind):
    variants = ("PNG", 0), ("PNG", 0), ("JPEG", 0), ("PNG", 1)
    samples = [(seed // 4, encode_image(seed, *item)) for seed in range(40) for item in variants]
    faces = load_samples(kind, samples)
    drawn = draw_all(faces)
    assert len(drawn) == 8
    for index, copies in drawn.items():
        assert sorted([index, *copies]) == [index // 4 * 4 + offset for offset in range(4)]
    assert not any(draw_all(faces, groups_copies=False).values())


@both_kinds
def test_pass_is_cached_until_any_image_or_label_changes(kind, scan_calls):
    samples, fingerprints = make_samples(np.arange(40) // 4), []
    for edit in (samples[17], (samples[17][0], encode_image(99)), (0, samples[17][1])):
        samples[17] = edit
        write_dataset(kind, samples)
        fingerprints.append(load_written(kind, ["set"]).compute_fingerprint())
        assert load_written(kind, ["set"]).compute_fingerprint() == fingerprints[-1]
    assert len(set(fingerprints)) == len(scan_calls) == 3


def test_edit_that_restores_size_and_modification_time_is_detected(scan_calls):
    write_dataset("recordio", make_samples([0, 0, 1, 1]))
    path, before = Path("set/train.rec"), load_written("recordio").labels.tolist()
    status, content = path.stat(), bytearray(path.read_bytes())
    content[12:16] = np.float32(1).tobytes()
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (before, load_written("recordio").labels.tolist()) == ([0, 0, 1, 1], [1, 0, 1, 1])


def test_dataset_that_declares_no_source_paths_is_read_each_time(scan_calls):
    write_dataset("map_style", make_samples([0, 1]))
    load_written("map_style"), load_written("map_style")
    assert len(scan_calls) == 2
    with pytest.raises(UserError, match="source_paths lists absent, which does not exist"):
        load_written("map_style", "absent")


def test_transient_read_failure_is_not_cached(scan_calls):
    write_dataset("map_style", make_samples([0, 1]))
    Path("set/1.bin").rename("moved")
    assert len(load_written("map_style", "set/labels.json")) == 1
    Path("moved").rename("set/1.bin")
    assert len(load_written("map_style", "set/labels.json")) == 2


def test_a_torchvision_dataset_is_cached_by_its_files(scan_calls):
    datasets = pytest.importorskip("torchvision.datasets")
    write_dataset("folders", make_samples([0, 1]))

    def load_identities():
        return load_reader(MapStyleReader(datasets.ImageFolder("set"), "definition")).identities

    assert load_identities() == load_identities() == ["p0", "p1"]
    assert len(scan_calls) == 1
    Path("set/p0/0.png").write_bytes(b"")
    assert load_identities() == ["p1"]


@both_kinds
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_parallel_pass_equals_the_serial_one(kind, monkeypatch):
    monkeypatch.setattr(packed_scan, "_CHUNK_SIZE", 4)
    write_dataset(kind, [(0, b"text")] * 5 + make_samples(np.arange(18) // 3))
    results = []
    for worker_count in ("1", "2"):
        monkeypatch.setenv("OMP_NUM_THREADS", worker_count)
        faces = load_written(kind)
        results.append((faces.compute_fingerprint(), faces.hashes.tolist(), faces.excluded))
    assert results[0] == results[1]
    assert faces.identities == list("012345")


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_each_worker_of_the_pass_uses_one_thread(monkeypatch):
    class LabeledByThreadCount:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            thread_count = max(pool["num_threads"] for pool in threadpool_info())
            return np.zeros((4, 4), np.uint8), thread_count

    monkeypatch.setattr(packed_scan, "_CHUNK_SIZE", 1)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with threadpool_limits(2):
        assert load_reader(MapStyleReader(LabeledByThreadCount(), "")).identities == ["1"]


def test_image_that_becomes_unreadable_stops_the_job():
    faces = load_samples("map_style", make_samples([0, 1]))
    Path("set/1.bin").write_bytes(b"")
    with pytest.raises(UserError, match="item 1 was readable when the job started"):
        faces.load_crop(1)
