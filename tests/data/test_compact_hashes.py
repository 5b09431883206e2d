import json

import numpy as np
import pytest

from faceprobe.data.compact_hashes import (
    MAX_COPY_DISTANCE,
    find_nearest_copies,
    hash_images,
    parse_hashes,
)
from faceprobe.data.copy_detection import compute_perceptual_hash
from faceprobe.data.exported_hashes import export_trained_images, import_trained_images
from faceprobe.data.images import resize
from faceprobe.data.sources.synthetic import render_face
from faceprobe.data.trained_images import TrainedImages
from faceprobe.errors import CorruptFileError, UserError
from tests.helpers import load_test_dataset


def draw_hashes(rng, count):
    return rng.integers(2**64, size=(count, 4), dtype=np.uint64)


def flip_bits(rng, hashes, bit_count):
    bits = np.unpackbits(hashes.view(np.uint8), axis=1)
    for row in bits:
        row[rng.choice(256, bit_count, replace=False)] ^= 1
    return np.packbits(bits, axis=1).view(np.uint64)


def test_batched_hashes_equal_the_leading_bits_of_the_perceptual_hash():
    images = [resize(render_face(0, index, 0), 20 + 9 * index, 112) for index in range(40)]
    images[3] = images[3][..., 0]
    expected = parse_hashes(map(compute_perceptual_hash, images))
    assert np.bitwise_count(hash_images(images) ^ expected).sum(1).max() <= 1  # Rounding differs.


def test_image_without_contrast_matches_only_an_identical_image():
    black, gray = np.zeros((20, 20), np.uint8), np.ones((20, 20), np.uint8)
    queries = hash_images([np.dstack([black] * 3), gray])
    assert find_nearest_copies(queries, hash_images([black]))[0].tolist() == [0, -1]


@pytest.mark.parametrize("reference_count", [1, 300, 50_000])
@pytest.mark.parametrize(
    ("bit_count", "recall"), [(0, 1), (8, 1), (MAX_COPY_DISTANCE, 0.97), (MAX_COPY_DISTANCE + 1, 0)]
)
def test_search_finds_planted_copies_and_nothing_else(reference_count, bit_count, recall):
    rng = np.random.default_rng(0)
    references, sources = draw_hashes(rng, reference_count), rng.integers(reference_count, size=300)
    nearest, distances = find_nearest_copies(
        flip_bits(rng, references[sources], bit_count), references
    )
    is_found = nearest >= 0
    assert is_found.mean() >= recall if recall else not is_found.any()
    assert (nearest[is_found] == sources[is_found]).all()
    assert (distances[is_found] == bit_count).all()


def test_nearest_crop_decides_and_continued_training_accumulates():
    rng = np.random.default_rng(0)
    first, second = draw_hashes(rng, 20), draw_hashes(rng, 20)
    unseen = flip_bits(rng, first[:5], 12)
    record = TrainedImages().with_crop_hashes(first, unseen, ["ann"])
    assert record.compute_seen_hash_mask(flip_bits(rng, first, 2)).all()
    assert not record.compute_seen_hash_mask(np.vstack([flip_bits(rng, unseen, 2), second])).any()

    trained = np.vstack([first[:10], second, flip_bits(rng, unseen, 1)])
    record = record.with_crop_hashes(trained, second[:0], ["bob"])
    assert (len(record.crop_hashes), record.identities) == (45, {"ann", "bob"})
    assert record.compute_seen_hash_mask(np.vstack([first, second, unseen])).all()


def test_record_of_a_directory_survives_both_serializations():
    faces = load_test_dataset()
    record = TrainedImages().with_training_faces(faces, np.arange(0, len(faces), 2))
    for stored in (json.loads(json.dumps(record.to_stored())), record.to_checkpoint_entries()):
        restored = TrainedImages.from_stored(stored)
        assert restored.compute_fingerprint() == record.compute_fingerprint()
        assert restored.identities == set(faces.identities)
        assert restored.compute_seen_face_mask(faces).tolist() == [True, False] * (len(faces) // 2)


def test_large_record_is_exported_beside_the_model(tmp_path):
    rng, model_path = np.random.default_rng(0), tmp_path / "model.onnx"
    record = TrainedImages().with_crop_hashes(draw_hashes(rng, 60_000), draw_hashes(rng, 9), ["a"])
    metadata = export_trained_images(record, model_path)
    assert len(json.dumps(metadata)) < 1000
    restored = import_trained_images(metadata, model_path)
    assert np.array_equal(restored.crop_hashes, record.crop_hashes)
    assert np.array_equal(restored.unseen_crop_hashes, record.unseen_crop_hashes)

    (sidecar,) = tmp_path.iterdir()
    sidecar.write_bytes(sidecar.read_bytes()[:-5])
    with pytest.raises(CorruptFileError, match=r"model\.trained is damaged"):
        import_trained_images(metadata, model_path)
    sidecar.unlink()
    restored = import_trained_images(metadata, model_path)  # Embedding does not need the file.
    with pytest.raises(UserError, match=r"model\.trained is missing"):
        restored.compute_seen_face_mask(load_test_dataset())
