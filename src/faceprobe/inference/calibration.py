"""Default match and quality thresholds, measured in advance on a pretrained backbone.

They are used where there are too few labeled faces to fit a threshold, and to detect low-quality
faces.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Calibration:
    """Default match and quality thresholds that were measured on one pretrained backbone.

    All are cosine distances between embeddings of aligned faces. A degraded centroid is the mean
    embedding of synthetic faces after one degradation, such as blur or noise.

    Attributes:
        impostor_rates: Maps distance thresholds, in ascending order, to the fraction of pairs of
            different identities whose distance is below the threshold.
        margin: The minimum difference between a query's distance to the third nearest identity and
            its distance to an accepted match, for a false-accept rate of 1%.
        low_quality_distance: A face nearer than this to a degraded centroid is flagged as
            low-quality. 99.7% of good-quality faces are farther.
        sharp_distance: A face at least this far from every degraded centroid is treated as sharp,
            even if the pixel-based blur check flags it.
        confident_match_distance: A face nearer than this to a good-quality gallery face is treated
            as recognizable, even if it was flagged as low-quality.
    """

    impostor_rates: Mapping[float, float]
    margin: float
    low_quality_distance: float
    sharp_distance: float
    confident_match_distance: float

    @property
    def max_threshold(self) -> float:
        """The largest calibrated distance threshold, for comparisons with only a few faces."""
        return max(self.impostor_rates)

    def interpolate_threshold(self, rate_per_pair: float) -> float:
        """Return the distance threshold whose false-accept rate per face pair is `rate_per_pair`.

        It is interpolated from `impostor_rates` on a log scale, and clamped to that table's range.
        """
        log_rates = np.log(list(self.impostor_rates.values()))
        return float(np.interp(np.log(rate_per_pair), log_rates, list(self.impostor_rates)))


MOBILEFACENET_CALIBRATION = Calibration(
    # The rates are over all impostor pairs among the 7,701 images of LFW's ten folds. They end at
    # 0.55, because 0.6 accepts few more genuine pairs and many more lookalikes.
    impostor_rates={0.4: 5.7e-7, 0.45: 1.2e-6, 0.5: 3.4e-6, 0.55: 1.8e-5},
    margin=0.15,
    low_quality_distance=0.7,
    sharp_distance=0.9,
    confident_match_distance=0.3,
)
