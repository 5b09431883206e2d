"""torchmetrics modules that gather samples across batches and processes, and score retrieval."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from faceprobe.errors import require, require_choice
from faceprobe.matching.distances import DISTANCES
from faceprobe.matching.metrics import score_retrieval


class SampleAccumulator(Metric):
    """A torchmetrics `Metric` that collects each sample's vector and label across batches.

    It also gathers them from all processes. A distributed sampler repeats samples to give every
    process the same number, which would bias the scores. If `update` receives the samples' data set
    indices, `compute` therefore returns each sample once, sorted by index.
    """

    full_state_update = False
    is_differentiable = False
    rows: list[Tensor]
    labels: list[Tensor]
    indices: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for name in ("rows", "labels", "indices"):
            self.add_state(name, default=[], dist_reduce_fx="cat")

    def update(self, features: Tensor, labels: Tensor, indices: Tensor | None = None) -> None:
        """Store the feature vectors and labels of a batch of B samples, for `compute` to return.

        Args:
            features: (B, ...) tensor. Each sample is flattened to a float32 vector.
            labels: (B,) integer labels.
            indices: (B,) the samples' indices in their data set, used to remove repeated samples.
                It can be omitted if there is only one process.
        """
        self.rows.append(features.detach().flatten(1).to(torch.float32, copy=True))
        self.labels.append(labels.detach().clone())
        if indices is not None:
            self.indices.append(indices.detach().clone())

    def compute(self) -> Any:
        """Return the N collected samples as a dict of tensors.

        Its keys are `rows` for the (N, D) feature vectors, `labels` for the (N,) labels and
        `indices` for the (N,) data set indices, which are 0 to N - 1 if `update` received none.
        """
        require(
            len(self.rows), "The metric has received no samples. Call update() before compute()."
        )
        rows, labels = dim_zero_cat(self.rows), dim_zero_cat(self.labels)
        indices = dim_zero_cat(self.indices) if len(self.indices) else torch.empty(0)
        if not len(indices):
            return {"rows": rows, "labels": labels, "indices": torch.arange(len(rows))}
        require(
            len(indices) == len(rows),
            f"The metric received {len(indices)} indices for {len(rows)} samples. Pass the "
            "`indices` argument either to every update() call or to none.",
        )
        distinct = torch.from_numpy(np.unique(indices.cpu().numpy(), return_index=True)[1])
        return {"rows": rows[distinct], "labels": labels[distinct], "indices": indices[distinct]}


class RetrievalMetrics(SampleAccumulator):
    """A torchmetrics `Metric` that scores retrieval with each sample as a query for all the others.

    It reports, in percent, average retrieval precision (ARP), recall (ARR) and F-score at each K,
    the average normalized modified retrieval rank (ANMRR) and mean average precision (mAP).

    Call `update(features, labels, indices)` with (B, D), (B,) and (B,) tensors. `indices` are the
    samples' indices in their data set, and are optional on a single process.

    Args:
        ks: The values of K for the metrics that score the top K results, such as `arp_at_K`.
        distance: The distance to rank by: chi_square, euclidean, cosine, l1, d1 or emd.
        gpu_ranking: Whether to rank features that are on a GPU there, instead of on the CPU.
        groups: For each index of the data set, a number that is equal for similar samples of one
            label. Such a group counts as one sample, and is not retrieved for its own samples.
        **kwargs: Options of `torchmetrics.Metric`.

    Attributes:
        per_query: Set by `compute`. It maps each metric's name to the (Q,) scores of the queries,
            and the key `row` to the queries' data set indices.
    """

    def __init__(
        self,
        ks: Sequence[int] = (1, 5, 10),
        distance: str = "cosine",
        gpu_ranking: bool = False,
        groups: np.ndarray | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_choice("distance", distance, DISTANCES)
        self.ks, self.distance, self.gpu_ranking = tuple(ks), distance, gpu_ranking
        self.groups = groups
        self.per_query: dict[str, Tensor] = {}

    def compute(self) -> dict[str, Tensor]:
        """Return a dict from each retrieval metric's name to its mean, as a float64 scalar.

        The scores of the individual queries are stored in `self.per_query`.
        """
        samples = super().compute()
        features, labels = samples["rows"], samples["labels"].cpu()
        indices = samples["indices"].cpu()
        device = features.device if self.gpu_ranking else None
        groups = None if self.groups is None else np.asarray(self.groups)[indices.numpy()]
        scores = score_retrieval(
            features, labels, self.ks, self.distance, device=device, groups=groups
        )
        self.per_query = {"row": indices[scores.query_indices]} | {
            name: torch.from_numpy(values).float() for name, values in scores.per_query.items()
        }
        return {
            name: torch.tensor(mean, dtype=torch.float64)
            for name, mean in scores.compute_means().items()
        }
