import numpy as np
import pytest

from faceprobe import UserError
from faceprobe.data.degradation_levels import DEGRADATIONS, degrade_faces, parse_degradation_levels
from tests.helpers import load_test_dataset


@pytest.fixture(scope="module")
def faces():
    return load_test_dataset()


@pytest.mark.parametrize("name", DEGRADATIONS)
def test_a_higher_severity_changes_the_pixels_more(faces, name):
    original, fingerprints, errors = faces.load_crop(3).astype(float), set(), []
    for level in parse_degradation_levels([name]):
        degraded = degrade_faces(faces, [3], level, seed=0)
        fingerprints.add(degraded.crops_fingerprint)
        errors.append(np.square(degraded.load_crop(0) - original).mean())
    assert (np.diff([0, *errors]) > 0).all()
    assert len(fingerprints) == len(errors) == 4


@pytest.mark.parametrize("item", ["occlusion:0.2", "darkness:0.2"])
def test_the_random_draws_depend_on_the_seed_and_the_image_only(faces, item):
    (level,) = parse_degradation_levels([item])
    alone, other_seed = (degrade_faces(faces, [3], level, seed) for seed in (0, 1))
    assert (degrade_faces(faces, [9, 1, 3], level, 0).load_crop(2) == alone.load_crop(0)).all()
    assert (other_seed.load_crop(0) != alone.load_crop(0)).any()
    assert other_seed.crops_fingerprint != alone.crops_fingerprint


def test_an_occlusion_covers_the_stated_fraction(faces):
    (level,) = parse_degradation_levels(["occlusion:0.3"])
    degraded = degrade_faces(faces, range(8), level, 0)
    for index in range(8):
        assert (degraded.load_crop(index) == 30).mean() == pytest.approx(0.3, abs=0.03)


def test_explicit_strengths_are_ordered_by_severity():
    assert parse_degradation_levels(["jpeg:5", "blur:3", "jpeg:50", "blur:0.5", "jpeg:5"]) == [
        *[("jpeg", 50, 1), ("jpeg", 5, 2)],
        *[("blur", 0.5, 1), ("blur", 3, 2)],
    ]


@pytest.mark.parametrize("item", ["fog", "blur:", "blur:strong", "blur:nan", "occlusion:20"])
def test_an_invalid_item_is_refused_by_name(item):
    with pytest.raises(UserError, match=item):
        parse_degradation_levels([item])
