"""A custom evaluation protocol, with which the `commands` part times `faceprobe evaluate`."""

from typing import Any

import numpy as np

from faceprobe import EvaluationProtocol, MetricSpec, ResultSpec


class Scatter(EvaluationProtocol):
    """Scores the distance of each embedding to the mean embedding of its identity."""

    result_spec = ResultSpec("Scatter", [MetricSpec("scatter", "minimize", unit=None)])

    def compute_scores(self, inputs: Any, embeddings: Any) -> Any:
        labels, scores = inputs.faces.labels, {}
        for item in embeddings:
            means = np.stack([item.vectors[labels == label].mean(0) for label in np.unique(labels)])
            scores[item.method] = {"scatter": np.linalg.norm(item.vectors - means[labels], axis=1)}
        return self.average_image_scores(inputs.faces, scores)
