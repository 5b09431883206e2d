"""Evaluates the model on benchmarks, such as LFW pair verification, at each validation."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from faceprobe.data.faces import FaceDataset
from faceprobe.evaluation.protocol import (
    Embeddings,
    EvaluationProtocol,
    ProtocolInputs,
    run_protocol,
)
from faceprobe.evaluation.result_specs import TRAINING
from faceprobe.inference.descriptors import EMBEDDING
from faceprobe.matching.metrics_module import SampleAccumulator
from faceprobe.progress import track_progress
from faceprobe.training.callback_base import LowOverheadCallback
from faceprobe.training.lightning_internals import log_scalars
from faceprobe.training.module import FaceModule
from faceprobe.training.progress import is_partial_validation

_BATCH_SIZE = 64


class Benchmark(NamedTuple):
    """An evaluation protocol, such as verification, and the images and labels that it scores."""

    protocol: EvaluationProtocol
    inputs: ProtocolInputs


class ProtocolCallback(LowOverheadCallback):
    """A callback that evaluates benchmarks at each validation, and logs `BENCHMARK/METRIC` values.

    It logs only the metrics that are declared as higher-is-better or lower-is-better for training,
    which excludes values such as counts.

    Args:
        benchmarks: Maps each benchmark's name to its evaluation protocol and data.

    Attributes:
        sample_scores: Maps each benchmark's name to the per-sample values of its main metric at the
            latest validation.
    """

    def __init__(self, benchmarks: Mapping[str, Benchmark]) -> None:
        self.benchmarks = benchmarks
        self.sample_scores: dict[str, Tensor] = {}

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, FaceModule)
        if is_partial_validation(trainer):
            return
        for name, (protocol, inputs) in self.benchmarks.items():
            scores = run_protocol(protocol, inputs, _embed_faces(pl_module, name, inputs.faces))
            self.sample_scores[name] = torch.tensor(
                scores.outcomes[protocol.result_spec.main_key].to_numpy()
            )
            for metric, mean in pd.DataFrame(scores.rows).groupby("metric").value.mean().items():
                if TRAINING.get_metric(key := f"{name}/{metric}").spec.direction:
                    log_scalars(trainer, {key: torch.tensor(mean)})


def _embed_faces(module: FaceModule, name: str, faces: FaceDataset) -> list[Embeddings]:
    """Return the L2-normalized embeddings of all `faces`, computed with `module`.

    In distributed training, each process embeds a shard and then receives all the embeddings.
    `name` is the benchmark name that the progress bar shows.
    """
    trainer, accumulator = module.trainer, SampleAccumulator().to(module.device)
    shard = torch.arange(trainer.global_rank % len(faces), len(faces), trainer.world_size)
    for indices in track_progress(shard.split(_BATCH_SIZE), f"Evaluating on {name}"):
        images = [faces.load_input(index, module.backbone.size) for index in indices.tolist()]
        with trainer.precision_plugin.forward_context():
            embeddings = module.embeddings(torch.from_numpy(np.stack(images)).to(module.device))
        accumulator.update(embeddings, indices.to(module.device), indices.to(module.device))
    vectors = accumulator.compute()["rows"].cpu().numpy()
    return [Embeddings(EMBEDDING, "cosine", vectors)]
