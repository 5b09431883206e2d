"""Saves the per-sample validation scores from before training and from the final validation."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from faceprobe.data.image_dataset import ImageDataset
from faceprobe.matching.groups import compute_group_weights
from faceprobe.runs.results import CONFUSIONS_FILENAME, OUTCOMES_FILENAME, write_csv
from faceprobe.runs.tracking import log_image, log_table
from faceprobe.training.callback_base import LowOverheadCallback
from faceprobe.training.datamodule import SplitDataModule
from faceprobe.training.history import round_metrics
from faceprobe.training.module import FaceModule
from faceprobe.training.progress import is_partial_validation
from faceprobe.training.protocol_callback import ProtocolCallback
from faceprobe.training.retrieval_callback import RetrievalCallback

WORST_ERRORS_FILENAME = "errors.png"
_MAX_LOGGED_CONFUSIONS = 20
_BENCHMARKS_KEY = "pairs"  # In place of a subset, for the scores that are keyed by benchmark.

type Columns = dict[str, Tensor]  # `row` holds the images' indices, and each other entry a score.


class OutcomeRecorder(LowOverheadCallback):
    """A callback that writes per-sample validation results to files when training ends.

    `outcomes.csv` has each sample's scores before training and at the final validation.
    `confusions.csv` counts the misclassified images by true and predicted identity. `errors.png` is
    an image grid of the misclassified images with the highest loss.

    Args:
        directory: The directory to write the files to.
        retrieval: The callback that provides the per-query retrieval scores for `outcomes.csv`.
        benchmarks: The callback that provides the per-sample benchmark scores for `outcomes.csv`.
        save_errors: Writes `errors.png`, given its path, the data set, and the per-image results of
            the final validation.
        should_log_images: Whether to also send `errors.png` to the trainer's loggers.
    """

    def __init__(
        self,
        directory: Path,
        retrieval: RetrievalCallback,
        benchmarks: ProtocolCallback,
        save_errors: Callable[[Path, ImageDataset, pd.DataFrame], None],
        should_log_images: bool,
    ) -> None:
        self._directory, self._retrieval, self._benchmarks = directory, retrieval, benchmarks
        self._save_errors, self._should_log_images = save_errors, should_log_images
        self._by_epoch: dict[float, list[tuple[str, Columns]]] = {}  # (subset, scores)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, FaceModule)
        if is_partial_validation(trainer):
            return
        scores = [("val", pl_module.validation_outcomes)]
        for prefix, columns in self._retrieval.per_query.items():
            scores.append((prefix.removesuffix("/") or "val", columns))
        scores.append((_BENCHMARKS_KEY, dict(self._benchmarks.sample_scores)))
        initial = {0: self._by_epoch[0]} if 0 in self._by_epoch else {}
        epoch = round_metrics({"epoch": trainer.callback_metrics["epoch"]})["epoch"]
        self._by_epoch = initial | {epoch: scores}

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (trainer.is_global_zero and self._by_epoch):
            return
        data: SplitDataModule = trainer.datamodule  # type: ignore[attr-defined]
        images = self._build_image_table(data)
        outcomes = pd.concat([images.drop(columns="row"), *self._iter_benchmark_tables()])
        decimals = dict.fromkeys(outcomes.columns[1:], 4)
        write_csv(self._directory / OUTCOMES_FILENAME, outcomes.round(decimals))
        if "val_error" in images:
            is_last = (images.epoch == max(self._by_epoch)) & (images.subset == "val")
            self._save_confusions(trainer, data.faces, images[is_last])

    def state_dict(self) -> dict[str, Any]:
        return {"kept": self._by_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._by_epoch = state_dict["kept"]

    def _save_confusions(self, trainer: Trainer, faces: ImageDataset, last: pd.DataFrame) -> None:
        errors, sheet_path = last[last.val_error > 0], self._directory / WORST_ERRORS_FILENAME
        confusions = errors.value_counts(["identity", "predicted"]).reset_index(name="images")
        write_csv(self._directory / CONFUSIONS_FILENAME, confusions)
        log_table(trainer.loggers, "confusions", confusions.head(_MAX_LOGGED_CONFUSIONS))
        sheet_path.unlink(missing_ok=True)  # A shorter run may have left one.
        if len(errors):
            self._save_errors(sheet_path, faces, last)
            if self._should_log_images:
                log_image(trainer.loggers, sheet_path)

    def _build_image_table(self, data: SplitDataModule) -> pd.DataFrame:
        keys = ["epoch", "subset", "row"]
        tables = [
            pd.DataFrame({name: _to_array(values) for name, values in columns.items()}).assign(
                epoch=epoch, subset=subset
            )
            for epoch, scores in self._by_epoch.items()
            for subset, columns in scores
            if subset != _BENCHMARKS_KEY and columns
        ]
        table = pd.concat(tables or [pd.DataFrame(columns=keys)])
        table = table.groupby(keys, as_index=False).first()
        names = {index: data.faces.get_name_and_identity(index) for index in table.row.unique()}
        table.insert(2, "path", [names[index][0] for index in table.row])
        table.insert(3, "identity", [names[index][1] for index in table.row])
        if (groups := data.faces.similarity_groups) is not None:
            table["weight"] = table.groupby(["epoch", "subset"]).row.transform(
                lambda indices: compute_group_weights(groups, indices.to_numpy(np.int64))
            )
        if "predicted" in table:
            table["predicted"] = table.predicted.map(dict(enumerate(data.identities)))
        return table

    def _iter_benchmark_tables(self) -> Iterator[pd.DataFrame]:
        for epoch, scores in self._by_epoch.items():
            for name, values in dict(scores)[_BENCHMARKS_KEY].items():
                protocol, inputs = self._benchmarks.benchmarks[name]
                yield pd.DataFrame(
                    {
                        "epoch": epoch,
                        "subset": "val",
                        "path": [f"{name}:{index}" for index in range(len(values))],
                        "identity": protocol.list_resampling_units(inputs),
                        f"{name}/{protocol.result_spec.main_key}": _to_array(values),
                    }
                )


def _to_array(values: Tensor) -> Any:
    return values.to("cpu", torch.float64 if values.is_floating_point() else None).numpy()
