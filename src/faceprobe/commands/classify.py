"""`faceprobe classify`: scores identity classifiers over repeated train/test splits."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Annotated, ClassVar

from pydantic import Field

from faceprobe.commands.jobs import JobSpec
from faceprobe.commands.model_loading import describe_descriptors, resolve_descriptors
from faceprobe.commands.result import Result
from faceprobe.commands.scoring import run_scoring_job
from faceprobe.config.base_schema import OneOrMany, PositiveInt
from faceprobe.config.errors import validate_config
from faceprobe.config.nodes import ConfigGroups, ConfigNode
from faceprobe.config.schemas import ScoringConfig
from faceprobe.config.unused_settings import UnusedSetting, declare_unused
from faceprobe.data.split_config import SplitConfig
from faceprobe.errors import require
from faceprobe.evaluation.classification import ClassificationProtocol
from faceprobe.evaluation.pipelines import BACKBONE_SOURCE, ParameterGrid, Pipeline
from faceprobe.inference.descriptors import PIXELS, Descriptor
from faceprobe.storage.catalog import Catalog

PAPER_PIPELINES = ["dct_rbf", "pixels_rbf", "pca_nn", "pca_rbf", "pca_dct_rbf", "pca_dct_nn"]
DEEP_PIPELINES = ["deep_rbf", "deep_nn"]
# The settings that only a pipeline with one of these steps or classifiers reads.
_KEYS_BY_STAGES = {
    ("pca",): ["dimensions"],
    ("dct", "block_dct"): ["dct_fractions"],
    ("rbf",): ["false_accept_rate", "spreads", "sigmas", "centres", "centres_per_class"],
}


class ClassifyConfig(ScoringConfig):
    """The settings of `faceprobe classify`."""

    result_spec = ClassificationProtocol.result_spec
    list_groups: ClassVar = {"pipelines": "pipeline"}
    unused_keys = ("dataset.queries_per_person",)

    pipelines: OneOrMany[str]
    repeats: Annotated[int, Field(ge=1, le=100_000)]
    split: SplitConfig
    false_accept_rate: float | None
    training_images: OneOrMany[int] | None
    dimensions: OneOrMany[PositiveInt]
    dct_fractions: OneOrMany[float]
    spreads: OneOrMany[str]
    sigmas: OneOrMany[float]
    centres: OneOrMany[str]
    centres_per_class: int

    @classmethod
    def resolve_before_model(cls, config: ConfigNode, groups: ConfigGroups) -> None:
        """Set the default `pipelines`, each a feature extractor with a classifier, in `config`.

        It is `DEEP_PIPELINES` (network features) if a backbone or a checkpoint is selected, and
        otherwise `PAPER_PIPELINES` (pixel, PCA and DCT features).
        """
        if config["pipelines"] is None:
            has_model = groups.is_model_selected(config)
            config["pipelines"] = DEEP_PIPELINES if has_model else PAPER_PIPELINES

    def list_descriptor_names(self) -> list[str]:
        """Return the name of the descriptor from which each pipeline takes its features."""
        return [_get_descriptor_name(self, item.source) for item in self.load_pipelines()]

    def load_pipelines(self) -> list[Pipeline]:
        """Read the YAML file of each distinct name in `pipelines`."""
        require(
            self.pipelines,
            "The setting pipelines is empty. List at least one, as in pipelines=[pca_nn].",
        )
        catalog = self.context.catalog
        return [_load_pipeline(name, catalog) for name in dict.fromkeys(self.pipelines)]

    def iter_unused_settings(self) -> Iterator[UnusedSetting]:
        """Yield the inherited unused settings, and those of the stages that no pipeline has."""
        yield from super().iter_unused_settings()
        stages = {name for item in self.load_pipelines() for name in (*item.steps, item.classifier)}
        for names, keys in _KEYS_BY_STAGES.items():
            if stages.isdisjoint(names):
                reason = f"none of pipelines=[{','.join(self.pipelines)}] has {names[0].upper()}"
                yield from declare_unused(keys, reason, ["pipelines", "checkpoint", "backbone"])
        if "kmeans" not in self.centres:
            yield UnusedSetting("centres_per_class", "centres does not list kmeans", ["centres"])
        if self.training_images:
            yield UnusedSetting("split.train", "training_images replaces it", ["training_images"])


def classify(cfg: ClassifyConfig) -> Result:
    """Score each of `cfg.pipelines`, a feature extractor with a classifier, on repeated splits.

    Each is evaluated for every combination of its hyperparameter values, such as `cfg.dimensions`.
    """
    catalog, pipelines = cfg.context.catalog, cfg.load_pipelines()
    grid = ParameterGrid(*(getattr(cfg, field.name) for field in fields(ParameterGrid)))
    trials = [trial for pipeline in pipelines for trial in grid.build_trials(pipeline)]
    descriptors = {item.source: _resolve_source_descriptor(cfg, item.source) for item in pipelines}
    protocol = ClassificationProtocol(
        trials,
        list(descriptors),
        cfg.split,
        cfg.repeats,
        cfg.training_images,
        cfg.false_accept_rate,
    )
    # A method is a pipeline here, so its version covers the pipeline's file and its descriptor's.
    descriptor_versions = describe_descriptors(cfg, list(descriptors.values())).facts["versions"]
    versions = {
        pipeline.name: catalog.hash_config("pipeline", pipeline.name)
        + descriptor_versions[descriptors[pipeline.source].name]
        for pipeline in pipelines
    }
    job_spec = JobSpec(inputs={"pipelines": versions}, facts={"versions": versions})
    return run_scoring_job(cfg, protocol, list(descriptors.values()), extra_spec=job_spec)


def _load_pipeline(name: str, catalog: Catalog) -> Pipeline:
    """Read the feature and classifier settings in `pipeline/NAME.yaml`, ignoring `name`'s case."""
    stems = {stem.lower(): stem for stem in catalog.list_files("pipeline")}
    stem = stems.get(name.lower(), name)
    node = {"name": stem} | catalog.read_config("pipeline", stem)
    return validate_config(Pipeline, node, f"pipeline {name}: ")


def _resolve_source_descriptor(cfg: ClassifyConfig, source: str) -> Descriptor:
    if source == PIXELS:
        return Descriptor(PIXELS, layer=PIXELS, scaling="none")
    return resolve_descriptors(cfg, [_get_descriptor_name(cfg, source)])[0]


def _get_descriptor_name(cfg: ClassifyConfig, source: str) -> str:
    if source == BACKBONE_SOURCE and cfg.context.meta_backbone:
        return cfg.context.meta_backbone.classify_descriptor
    return source
