"""Distance thresholds and ROC statistics for verifying whether two images show one identity.

A pair of images is accepted as a match if its distance is below the threshold. In this module,
`distances` is a (P,) array with one value for each pair, and `is_genuine` is a (P,) bool array that
is True if both images show the same identity. Rates are fractions, not percentages.
"""

import numpy as np

from faceprobe.errors import require


def validate_false_accept_rate(rate: float) -> None:
    """Raise `UserError` unless `rate` is strictly between 0 and 1."""
    require(
        0 < rate < 1,
        f"A false accept rate must be a fraction above 0 and below 1 (0.01 means 1%), not {rate}.",
    )


def compute_threshold_at_far(impostor_distances: np.ndarray, rate: float) -> float:
    """Return the highest distance threshold whose false accept rate (FAR) is at most `rate`.

    `impostor_distances` are the distances of pairs that show two different identities. The FAR is
    the fraction of them that are strictly below the threshold.
    """
    validate_false_accept_rate(rate)
    return _find_threshold(impostor_distances, _count_false_accepts(rate, len(impostor_distances)))


def is_far_measurable(rate: float, impostor_count: int) -> bool:
    """Return whether the false accept `rate` allows one false accept in `impostor_count` trials.

    Every lower rate gives the same threshold, so a score at such a rate would misstate its FAR.
    """
    validate_false_accept_rate(rate)
    return _count_false_accepts(rate, impostor_count) >= 1


def compute_tar_at_far(
    genuine_distances: np.ndarray,
    impostor_distances: np.ndarray,
    rate: float,
    impostor_count: int | None = None,
) -> float:
    """Return the true accept rate (TAR) at a false accept rate (FAR), or NaN if not measurable.

    Args:
        genuine_distances: The distances of the pairs that show one identity.
        impostor_distances: The distances of the pairs that show two identities.
        rate: The highest allowed FAR.
        impostor_count: The number of impostor pairs, if `impostor_distances` has only the lowest
            distances. These must be more than `rate * impostor_count`.
    """
    impostor_count = impostor_count or len(impostor_distances)
    if not is_far_measurable(rate, impostor_count):
        return np.nan
    threshold = _find_threshold(impostor_distances, _count_false_accepts(rate, impostor_count))
    return float(np.mean(genuine_distances < threshold))


def compute_roc(
    distances: np.ndarray, is_genuine: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return an ROC curve as three arrays: thresholds, false accept rates and true accept rates.

    The thresholds ascend, and a pair is accepted if its entry in `distances` is below the
    threshold. `is_genuine` is True for each pair whose two images show the same identity.
    """
    distinct = np.unique(distances).astype(np.float64)
    thresholds = np.concatenate([[-np.inf], (distinct[:-1] + distinct[1:]) / 2, [np.inf]])
    far, tar = (
        np.searchsorted(np.sort(distances[mask]), thresholds) / mask.sum()
        for mask in (~is_genuine, is_genuine)
    )
    return thresholds, far, tar


def find_max_accuracy_threshold(distances: np.ndarray, is_genuine: np.ndarray) -> float:
    """Return the threshold for which `distances < threshold` equals `is_genuine` most often."""
    thresholds, far, tar = compute_roc(distances, is_genuine)
    return float(thresholds[np.argmax(tar * is_genuine.sum() - far * (~is_genuine).sum())])


def compute_equal_error_rate(distances: np.ndarray, is_genuine: np.ndarray) -> float:
    """Return the equal error rate, at which the false accept and false reject rates are equal.

    It is a fraction, interpolated linearly on the ROC curve of the pair `distances`. `is_genuine`
    is True for each pair whose two images show the same identity.
    """
    _, far, tar = compute_roc(distances, is_genuine)
    return float(np.interp(0, far - (1 - tar), far))


def compute_roc_auc(distances: np.ndarray, is_genuine: np.ndarray) -> float:
    """Return the area under the ROC curve, from 0 to 1, for predicting `is_genuine` by distance.

    `is_genuine` is True for each same-identity pair, and a low entry in `distances` predicts True.
    """
    _, far, tar = compute_roc(distances, is_genuine)
    return float(np.trapezoid(tar, far))


def _count_false_accepts(rate: float, impostor_count: int) -> int:
    # The tolerance absorbs rounding, as in 0.29 * 100 = 28.999999999999996.
    return int(rate * impostor_count + 1e-9)


def _find_threshold(impostor_distances: np.ndarray, false_accept_count: int) -> float:
    return float(np.partition(impostor_distances, false_accept_count)[false_accept_count])
