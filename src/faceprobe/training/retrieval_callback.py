"""A callback that computes retrieval metrics from the embeddings of the validation images."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from faceprobe.errors import require, require_choice
from faceprobe.matching.distances import DISTANCES
from faceprobe.matching.metrics import NoRelevantImagesError
from faceprobe.matching.metrics_module import RetrievalMetrics
from faceprobe.training.lightning_internals import log_scalars
from faceprobe.training.progress import is_partial_validation


class RetrievalCallback(Callback):
    """Logs retrieval metrics, such as mAP, at each validation of any LightningModule.

    Each validation sample is a query against all other samples of its data loader. The module's
    `validation_step` must return `{"features": (B, D), "labels": (B,), "indices": (B,)}`, or an
    empty dict to skip the batch. `indices` are the samples' data set indices, and are required only
    in distributed training or with `groups`.

    Args:
        ks: The values of K for the metrics that score the top K results, such as `arp_at_K`.
        distance: The distance to rank by: chi_square, euclidean, cosine, l1, d1 or emd. The
            default, cosine, also accepts negative features.
        prefixes: The prefix of the metric names for each validation loader. By default the first
            loader has no prefix, and the others have `loader1/`, `loader2/` and so on.
        gpu_ranking: Whether to rank features that are on a GPU there, instead of on the CPU.
        groups: For each index of the data set, a number that is equal for similar samples of one
            label. Such a group counts as one sample, and is not retrieved for its own samples.

    Attributes:
        per_query: The scores of each query at the latest validation, as
            `per_query[prefix][metric]`.
    """

    def __init__(
        self,
        ks: Sequence[int] = (1, 5, 10),
        distance: str = "cosine",
        prefixes: Sequence[str] = ("",),
        gpu_ranking: bool = False,
        groups: np.ndarray | None = None,
    ) -> None:
        require_choice("distance", distance, DISTANCES)
        self.ks, self.distance, self.prefixes = ks, distance, prefixes
        self.gpu_ranking, self.groups = gpu_ranking, groups
        self.per_query: dict[str, dict[str, Tensor]] = {}
        self._metrics: dict[int, RetrievalMetrics] = {}  # By loader index.

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if is_partial_validation(trainer) or (isinstance(outputs, dict) and not outputs):
            return
        needs_indices = trainer.world_size > 1 or self.groups is not None
        keys = {"features", "labels"} | ({"indices"} if needs_indices else set())
        require(
            isinstance(outputs, Mapping) and keys <= outputs.keys(),
            "RetrievalCallback requires the LightningModule's validation_step to return a dict "
            f"with the keys {sorted(keys)}.",
        )
        if dataloader_idx not in self._metrics:
            self._metrics[dataloader_idx] = RetrievalMetrics(
                self.ks, self.distance, self.gpu_ranking, self.groups
            )
        metric = self._metrics[dataloader_idx]
        metric.update(outputs["features"], outputs["labels"], outputs.get("indices"))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics, self._metrics, self.per_query = self._metrics, {}, {}
        for index, metric in metrics.items():
            prefix = self.prefixes[index] if index < len(self.prefixes) else f"loader{index}/"
            try:
                scores = metric.compute()
            except NoRelevantImagesError:  # One image per identity still has a validation error.
                continue
            log_scalars(trainer, {prefix + name: score for name, score in scores.items()})
            self.per_query[prefix] = metric.per_query
