"""Open-set identification: the true positive identification rate (TPIR) at a false positive rate.

A search is a true positive if its nearest gallery entry is a mate and is nearer than the threshold.
A search by a non-mated probe is a false positive if any entry is nearer than the threshold, and the
FPIR is the fraction of such searches that are. Each gallery has its own threshold, and the TPIR is
the mean over the galleries.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from faceprobe.evaluation.intervals import compute_pseudovalues
from faceprobe.matching.identification import GallerySearch
from faceprobe.matching.operating_points import OperatingPoint
from faceprobe.runs.results import PSEUDOVALUE_SUFFIX

_MAX_CURVE_POINT_COUNT = 200


@dataclass(frozen=True)
class OpenSetScorer:
    """Scores the searches of Q probes at thresholds that their non-mated searches determine.

    Attributes:
        searches: The results for each gallery.
        impostor_masks: For each gallery, (Q,) bool: the non-mated probes that count.
        weights: (Q,) the weight of each probe.
    """

    searches: Sequence[GallerySearch]
    impostor_masks: Sequence[np.ndarray]
    weights: np.ndarray

    def compute_outcomes(self, rate: float) -> dict[str, np.ndarray]:
        """Return the (Q,) per-probe scores at the measurable FPIR `rate`, by column name.

        The columns are the true positives, their pseudovalues and the false positives, in percent.
        A score is NaN for a probe to which it does not apply.
        """
        shape = len(self.searches), len(self.weights)
        true_positives, false_positives = np.full((2, *shape), np.nan)
        pseudovalues = np.empty(shape)
        for index, point in enumerate(self._find_operating_points(rate)):
            search, is_impostor = self.searches[index], self.impostor_masks[index]
            is_mated, influences = search.is_mated, np.zeros(len(self.weights))
            genuine = search.hit_distances[is_mated]
            is_false_positive = search.nearest_distances[is_impostor] < point.threshold
            influences[is_mated] = point.compute_genuine_influences(genuine, self.weights[is_mated])
            influences[is_impostor] = point.compute_impostor_influences(is_false_positive, 1)
            pseudovalues[index] = compute_pseudovalues(
                point.true_accept_rate, influences, self.weights
            )
            true_positives[index, is_mated] = genuine < point.threshold
            false_positives[index, is_impostor] = is_false_positive
        name = format_tpir_name(rate)
        return {
            name: 100 * pd.DataFrame(true_positives).mean().to_numpy(),
            name + PSEUDOVALUE_SUFFIX: pseudovalues.mean(axis=0),
            f"fpir_at_{rate:g}": 100 * pd.DataFrame(false_positives).mean().to_numpy(),
        }

    def build_curve(self, method: str) -> pd.DataFrame:
        """Return the rows of `open_set.csv` for `method`: TPIR at log-spaced, measurable FPIRs."""
        impostor_count = min(mask.sum() for mask in self.impostor_masks)
        counts = np.unique(np.geomspace(1, impostor_count, _MAX_CURVE_POINT_COUNT).astype(int))
        rates = counts[counts < impostor_count] / impostor_count
        tpirs = [
            np.mean([point.true_accept_rate for point in self._find_operating_points(rate)])
            for rate in rates
        ]
        columns = {"false_accept_rate": 100 * rates, "true_accept_rate": 100 * np.array(tpirs)}
        return pd.DataFrame({"method": method, **columns})

    def _find_operating_points(self, rate: float) -> list[OperatingPoint]:
        return [
            OperatingPoint.from_distances(
                search.hit_distances[search.is_mated],
                self.weights[search.is_mated],
                np.sort(search.nearest_distances[is_impostor]),
                rate,
            )
            for search, is_impostor in zip(self.searches, self.impostor_masks, strict=True)
        ]


def format_tpir_name(rate: float) -> str:
    """Return the name of the metric for the TPIR at the FPIR `rate`."""
    return f"tpir_at_fpir_{rate:g}"
