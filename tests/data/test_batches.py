from collections import Counter

import albumentations
import numpy as np

from faceprobe.data.batches import Augmentation, FaceBatches, load_resized_inputs
from faceprobe.data.sampling import BatchKey, SamplerConfig, compute_epoch_order, shard_batches
from faceprobe.data.sources.synthetic import render_face
from tests.helpers import load_test_dataset


def augment_face(transforms, seed, indices, positions, epoch=0):
    images = np.stack([render_face(0, 0, 0)] * len(indices))
    Augmentation(transforms, seed)(images, BatchKey(np.array(indices), np.array(positions), epoch))
    return [image.tobytes() for image in images]


def test_augmentation_differs_by_sample_and_epoch_yet_repeats():
    def draw_images(seed):
        rotation = [albumentations.Affine(rotate=(-30, 30), p=1)]
        return [
            x for epoch in range(3) for x in augment_face(rotation, seed, range(4), [0] * 4, epoch)
        ]

    assert draw_images(0) == draw_images(0)
    assert len(set(draw_images(0) + draw_images(1))) == 24


def test_transforms_fire_independently():
    flips = [albumentations.HorizontalFlip(p=0.5), albumentations.VerticalFlip(p=0.5)]
    assert len(set(augment_face(flips, 0, range(30), [0] * 30))) == 4


def test_flips_of_a_whole_batch_are_mirror_images_whatever_the_batching():
    flip, face = [albumentations.HorizontalFlip(p=0.25)], render_face(0, 0, 0)
    whole = augment_face(flip, 0, range(400), range(400))
    assert set(whole) == {face.tobytes(), face[:, ::-1].tobytes()}
    assert 70 < whole.count(face[:, ::-1].tobytes()) < 130
    assert augment_face(flip, 0, range(101, 400, 2), range(101, 400, 2)) == whole[101::2]
    assert augment_face(flip, 0, range(400), range(400), epoch=1) != whole


def test_prepared_inputs_equal_those_made_one_by_one(tmp_path):
    faces, key = (
        load_test_dataset(cache_directory=tmp_path),
        BatchKey(np.array([5, 0, 47]), np.arange(3), 0),
    )
    expected = FaceBatches(faces, faces.labels, 50)[key]
    for _ in ("written", "read back"):
        actual = FaceBatches(faces, faces.labels, 50, load_resized_inputs(faces, 50))[key]
        np.testing.assert_equal(actual, expected)
    faces.crop_cache.cache.limit_gb = 1e-3
    assert load_resized_inputs(faces, 50) is None


def test_the_balanced_sampler_draws_rare_identities_equally():
    labels = np.repeat(np.arange(4), [100, 20, 6, 2])
    order = compute_epoch_order(np.arange(128), labels, SamplerConfig("balanced", 4), 0, 0)
    assert all(set(Counter(batch).values()) == {4} for batch in labels[order].reshape(-1, 16))


def test_every_rank_gets_a_shard_of_every_batch():
    shards = [shard_batches(np.arange(9), 0, 4, rank, 2) for rank in (0, 1)]
    assert [[batch.indices.tolist() for batch in shard] for shard in shards] == [
        [[0, 2], [4, 6], [8]],
        [[1, 3], [5, 7], [8]],
    ]


def test_a_balanced_batch_stays_balanced_on_each_device():
    labels = np.repeat(np.arange(8), 8)
    order = compute_epoch_order(np.arange(64), labels, SamplerConfig("balanced", 4), 0, 0)
    shards = [shard_batches(order, 0, 32, rank, 4, chunk_size=4) for rank in range(4)]
    assert all(
        set(Counter(labels[key.indices]).values()) == {4} for shard in shards for key in shard
    )
    assert sorted(
        position for shard in shards for key in shard for position in key.epoch_positions
    ) == list(range(64))
