import numpy as np
import pytest
from scipy.spatial.distance import cdist

from faceprobe.gallery.calibration import fit_threshold
from faceprobe.gallery.identities import IdentityIndex


@pytest.mark.parametrize("unlabeled_count", [0, 1500])
def test_the_fitted_threshold_holds_its_rate_per_search(unlabeled_count):
    generator = np.random.default_rng(0)
    labels = np.repeat(np.arange(1000), generator.geometric(0.5, 1000))
    centroids = generator.normal(size=(1000, 16))
    labeled = centroids[labels] + 0.2 * generator.normal(size=(len(labels), 16))
    vectors = np.r_[labeled, generator.normal(size=(unlabeled_count, 16))]
    identities = [*map(str, labels), *[""] * unlabeled_count]
    threshold = fit_threshold(vectors, identities, "cosine", 0.05)
    impostor_distances = cdist(generator.normal(size=(4000, 16)), vectors, "cosine").min(1)
    assert 0.03 < np.mean(impostor_distances < threshold.value) < 0.075


def test_a_cluster_of_degraded_faces_neither_moves_the_threshold_nor_passes_the_margin():
    generator = np.random.default_rng(0)

    def sample_degraded(count):
        return generator.normal(size=(count, 64)) + 1.2

    clean, identities = generator.normal(size=(2000, 64)), list(map(str, range(2200)))
    vectors = np.r_[clean, sample_degraded(200)].astype(np.float32)
    clean_threshold = fit_threshold(clean, identities[:2000], "cosine", 0.01)
    threshold = fit_threshold(vectors, identities, "cosine", 0.01)
    assert threshold.value == pytest.approx(clean_threshold.value, abs=0.01)
    index, distances = IdentityIndex(identities), cdist(sample_degraded(300), vectors, "cosine")
    ranked = np.array([row[index.find_nearest_per_identity(row)] for row in distances])
    assert np.array_equal(ranked, np.sort(distances)[:, :3])
    assert (ranked[:, 0] < threshold.value).all()
    assert (ranked[:, 2] - ranked[:, 0] > threshold.margin).mean() <= 0.02
