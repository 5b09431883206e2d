"""`faceprobe retrieve`: scores how well features retrieve other images of the same identity."""

from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from faceprobe.commands.model_loading import (
    build_inference_config,
    load_model_spec,
    resolve_descriptors,
)
from faceprobe.commands.result import Result
from faceprobe.commands.scoring import run_scoring_job
from faceprobe.config.base_schema import OneOrMany, PositiveInt
from faceprobe.config.schemas import ScoringConfig
from faceprobe.data.faces import FaceDataset
from faceprobe.evaluation.retrieval import RankedScores, RetrievalProtocol
from faceprobe.field_traits import Trait
from faceprobe.inference.descriptors import Descriptor
from faceprobe.inference.embedder import Embedder
from faceprobe.models.hardware import choose_device
from faceprobe.reporting.activation_figures import build_activation_chart, build_layer_signal_chart
from faceprobe.reporting.contact_sheets import build_worst_query_rows, save_contact_sheet


class RetrieveConfig(ScoringConfig):
    """The settings of `faceprobe retrieve`."""

    result_spec = RetrievalProtocol.result_spec
    draws_faces = True
    list_groups: ClassVar = {"descriptors": "descriptor"}

    descriptors: OneOrMany[str]
    scored_split: Annotated[
        Literal["train", "val", "test", "all"] | None, Trait.UNHASHED_IF_NULL
    ] = None
    distances: OneOrMany[str] | None
    ks: OneOrMany[PositiveInt]
    gpu_ranking: Annotated[bool, Trait.UNHASHED]
    signals: bool


def retrieve(cfg: RetrieveConfig) -> Result:
    """Score each feature type in `cfg.descriptors` by leave-one-out image retrieval.

    Each image is a query against all the others, and images of the same identity are relevant.
    """
    device = choose_device(cfg.device) if cfg.gpu_ranking else None
    protocol = RetrievalProtocol(cfg.ks, cfg.distances, device, cfg.scored_split)
    descriptors = resolve_descriptors(cfg, cfg.descriptors)
    return run_scoring_job(cfg, protocol, descriptors, partial(_save_figures, cfg))


def _save_figures(
    cfg: RetrieveConfig, directory: Path, faces: FaceDataset, scores: RankedScores
) -> list[Path]:
    """Save `matches.png` in `directory`, and return a list with its path.

    It shows the worst-scoring queries and their nearest images, for the features and distance with
    the highest mAP. With `cfg.signals`, plots of ReLU and AB-ReLU are saved too: their transfer
    functions, and their outputs for the first image's `fc7` features.
    """
    (method, distance), ranking = max(
        scores.rankings.items(), key=lambda item: item[1].compute_means()["map"]
    )
    title = f"{method}, {distance}: the worst queries (left) and their top matches"
    save_contact_sheet(directory / "matches.png", title, build_worst_query_rows(faces, ranking))
    if cfg.signals:
        relu7_input = Descriptor("input", "fc7", scaling="none")
        embedder = Embedder(load_model_spec(cfg), [relu7_input], build_inference_config(cfg))
        (signals,) = embedder(faces.load_input(0, embedder.input_size)[None])
        build_layer_signal_chart(signals[0]).save(directory)
        build_activation_chart().save(directory)
    return [directory / "matches.png"]
