import tracemalloc

import cv2
import numpy as np
import pytest
from PIL import Image

from faceprobe import UserError
from faceprobe.data.preprocessing import streamed_crops
from faceprobe.data.preprocessing.alignment import ARCFACE_TEMPLATE
from faceprobe.data.preprocessing.crop_cache import CropCache
from faceprobe.data.preprocessing.cropping import CropConfig, Cropper
from faceprobe.data.preprocessing.streamed_crops import StreamedCropCache
from faceprobe.data.records import Record
from faceprobe.data.sources.ijb import IJBFiles, read_image_list
from faceprobe.data.sources.template_pair_list import read_template_pairs
from faceprobe.storage.cache import Cache
from tests.ijb_files import write_ijb_set

TEMPLATE_IDS = np.array([1, 7, 187955])
PAIRS_TEXT = "1 187955 1\n7 187955 0\n7 1 0\n"
PAIRS_VARIANTS = {
    "plain": PAIRS_TEXT,
    "windows": "\ufeff" + PAIRS_TEXT.replace("\n", "\r\n"),
    "old mac": PAIRS_TEXT.replace("\n", "\r"),
    "no final newline": PAIRS_TEXT.strip(),
    "tabs and empty rows": PAIRS_TEXT.replace(" ", "\t").replace("\n", " \n\n"),
    "commas": PAIRS_TEXT.replace(" ", ", "),
}


@pytest.mark.parametrize("variant", PAIRS_VARIANTS)
def test_pair_list_variants_give_equal_pairs(variant, tmp_path):
    (path := tmp_path / "pairs.txt").write_bytes(PAIRS_VARIANTS[variant].encode())
    pairs = read_template_pairs(path, TEMPLATE_IDS)
    assert [column.tolist() for column in pairs] == [[0, 1, 1], [2, 2, 0], [True, False, False]]


@pytest.mark.parametrize(
    "line",
    ["1 7", "1 7 0 0", "1 7 2", "1 7 -1", "1 7 0.5", "1 8 0", "187956 1 0", f"{2**64 + 1} 7 0"],
)
@pytest.mark.parametrize("ending", ["", "\n1 7 0\n"])
def test_invalid_pair_line_is_named(line, ending, tmp_path):
    (path := tmp_path / "pairs.txt").write_text(f"{PAIRS_TEXT}\n{line}{ending}")
    with pytest.raises(UserError, match=f"line 5: .*'{line}'"):
        read_template_pairs(path, TEMPLATE_IDS)


@pytest.mark.parametrize("text", ["", "1 7 0\n", "1 7 1\n"])
def test_pair_list_needs_both_kinds_of_pair(text, tmp_path):
    (path := tmp_path / "pairs.txt").write_text(text)
    with pytest.raises(UserError, match="both genuine"):
        read_template_pairs(path, TEMPLATE_IDS)


@pytest.mark.parametrize(
    ("edit_lines", "message"),
    [
        (lambda lines: lines[:-1], "lists 42 images, but .* lists 41"),
        (sorted, "different orders"),
        (lambda lines: ["file template medium", *lines], "separated by spaces"),
        (lambda lines: [*lines[:-1], "9.png 1"], r"line of 9\.png"),
        (lambda lines: [f"{line}.5" for line in lines], "must be integers"),
        (lambda lines: [], "separated by spaces"),
    ],
)
def test_invalid_template_list_is_refused(edit_lines, message, tmp_path):
    write_ijb_set(tmp_path / "IJBC")
    files = IJBFiles.locate(tmp_path, "ijbc")
    path = files.get_list_path("face_tid_mid.txt")
    path.write_text("\n".join(edit_lines(path.read_text().splitlines())))
    with pytest.raises(UserError, match=message):
        read_image_list(files)


@pytest.fixture
def streamed_set(tmp_path, monkeypatch):
    """Return a `StreamedCropCache` with shards of 20 images, and the 42 records of an IJB set."""
    monkeypatch.setattr(streamed_crops, "_SHARD_SIZE", 20)
    # Files count as unchanged only once their timestamps are older than this.
    monkeypatch.setattr("faceprobe.storage.digests.TIMESTAMP_RESOLUTION_SECONDS", 0)
    write_ijb_set(tmp_path)
    records = read_image_list(IJBFiles(tmp_path, "ijbc")).build_records(tmp_path, ["a"] * 42)
    return StreamedCropCache(Cropper(CropConfig(), tmp_path), Cache(tmp_path / "cache")), records


def test_streamed_crops_equal_stored_crops_and_an_independent_warp(streamed_set, tmp_path):
    streamed, records = streamed_set
    stored = CropCache(streamed.cropper, Cache(tmp_path / "stored"))
    samples, _ = streamed.prepare_samples(records)
    assert samples == stored.prepare_samples(records)[0]
    crop = streamed.load_crop(samples[0])
    assert np.array_equal(crop, stored.load_crop(samples[0]))
    points = np.reshape(records[0].landmarks, (5, 2))
    matrix, _ = cv2.estimateAffinePartial2D(points, ARCFACE_TEMPLATE, ransacReprojThreshold=99)
    expected = cv2.warpAffine(np.asarray(Image.open(records[0].path)), matrix, (112, 112))
    resized = cv2.resize(crop, (112, 112), interpolation=cv2.INTER_AREA)
    assert np.corrcoef(resized.ravel(), expected.ravel())[0, 1] > 0.995


def test_streaming_keeps_no_crop_in_memory_or_on_disk(streamed_set, tmp_path):
    streamed, records = streamed_set
    streamed.prepare_samples(records[:1])
    tracemalloc.start()
    samples, _ = streamed.prepare_samples(records)
    crop_bytes = sum(streamed.load_crop(sample).nbytes for sample in samples)
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    entries = list((tmp_path / "cache").glob("*/*/*"))
    assert len(entries) == 2 * 4  # Each shard has its metadata and its list of source files.
    assert max(retained_bytes, sum(path.stat().st_size for path in entries)) < crop_bytes / 5


def test_only_an_edited_image_is_read_again(streamed_set, monkeypatch):
    streamed, records = streamed_set
    samples, _ = streamed.prepare_samples(records)
    records[25].path.write_bytes(records[0].path.read_bytes())
    with pytest.raises(UserError, match="changed during the run"):
        streamed.load_crop(samples[25])
    decoded, read_photo = [], Record.read_photo
    monkeypatch.setattr(Record, "read_photo", lambda r: decoded.append(r) or read_photo(r))
    assert streamed.prepare_samples(records)[0][25].pixel_digest == samples[0].pixel_digest
    assert decoded == [records[25]]
