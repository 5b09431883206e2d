"""Classification pipelines (features, transforms, classifier) and their hyperparameter grid."""

from dataclasses import dataclass, field
from itertools import product
from typing import Any

from faceprobe.errors import require, require_choice
from faceprobe.inference.descriptors import PIXELS
from faceprobe.matching.rbf import RBFConfig
from faceprobe.runs.results import Row

BACKBONE_SOURCE = "backbone"  # Selects the backbone's default descriptor for classification.


@dataclass(frozen=True)
class Pipeline:
    """A classification method: the input features, the transforms to apply, and a classifier.

    Attributes:
        name: The name of the pipeline's YAML file without its extension. It is also the value of
            the `method` column in `results.csv`.
        source: The input features: `pixels` for grayscale pixel values, `backbone` for the
            backbone's default features, or the name of a descriptor (a configured network layer
            output).
        steps: The transforms to apply, in order: `block_dct` (discrete cosine transform of image
            blocks), `pca`, or `dct` (discrete cosine transform of the feature vector).
        classifier: `rbf` for a radial basis function network, or `nn` for nearest neighbor.
    """

    name: str
    source: str = PIXELS
    steps: list[str] = field(default_factory=list)
    classifier: str = "rbf"

    def __post_init__(self) -> None:
        require_choice("classifier", self.classifier, ("rbf", "nn"))
        for step in self.steps:
            require_choice("step", step, ("block_dct", "pca", "dct"))
        vector_steps = self.steps[1:] if self.source == PIXELS else self.steps
        require(
            "block_dct" not in vector_steps,
            f"The pipeline {self.name} has source={self.source} and steps={self.steps}, but "
            "block_dct is allowed only as the first step of a pipeline with source=pixels. Change "
            "the source or the steps in the pipeline's YAML file.",
        )


@dataclass(frozen=True)
class Trial:
    """A classification pipeline with one combination of hyperparameter values.

    Attributes:
        pipeline: The input features, the transforms and the type of classifier.
        dimensions: The number of principal components to retain, or None if there is no PCA step.
        dct_fraction: The fraction of DCT coefficients to retain, or None if there is no DCT step.
        rbf: The options of the RBF network, or None if the classifier is nearest neighbor.
    """

    pipeline: Pipeline
    dimensions: int | None
    dct_fraction: float | None
    rbf: RBFConfig | None

    def to_columns(self) -> Row:
        """Return the pipeline's name and hyperparameter values, keyed by `results.csv` column.

        Hyperparameters that the pipeline does not use are omitted.
        """
        columns = {"dimensions": self.dimensions, "dct_fraction": self.dct_fraction}
        if self.rbf:
            columns |= {key: getattr(self.rbf, key) for key in ("spread", "sigma", "centres")}
        used_columns = {key: value for key, value in columns.items() if value is not None}
        return {"method": self.pipeline.name} | used_columns


@dataclass(frozen=True)
class ParameterGrid:
    """The hyperparameter values for a grid search over classification pipelines.

    All combinations are evaluated in one job, so that they can share PCA results.

    Attributes:
        dimensions: The numbers of principal components that the `pca` step retains.
        dct_fractions: The fractions of DCT coefficients that the `dct` and `block_dct` steps
            retain.
        spreads: The rules that select the RBF network's Gaussian width, from `SPREAD_RULES`.
        sigmas: The Gaussian widths to try with the rule `fixed` in `spreads`.
        centres: The rules that select the RBF network's centers: `all`, `class_means` or `kmeans`.
        centres_per_class: The number of clusters in each class, for the rule `kmeans` in `centres`.
    """

    dimensions: list[int]
    dct_fractions: list[float]
    spreads: list[str]
    sigmas: list[float]
    centres: list[str]
    centres_per_class: int

    def build_trials(self, pipeline: Pipeline) -> list[Trial]:
        """Return a `Trial` for each distinct combination of this grid's hyperparameter values.

        Only the hyperparameters that `pipeline` uses are varied; the others are None in every
        `Trial`.
        """
        require(
            ("fixed" in self.spreads) == bool(self.sigmas),
            "sigmas must list the RBF Gaussian widths to try if spreads includes `fixed`, and must "
            f"be empty otherwise. Got spreads={self.spreads} and sigmas={self.sigmas}.",
        )
        unused: list[Any] = [None]
        rbf_configs = [
            RBFConfig(spread, centres, sigma, self.centres_per_class)
            for spread, centres in product(self.spreads, self.centres)
            for sigma in (self.sigmas if spread == "fixed" else unused)
        ]
        axes: tuple[list[Any], ...] = (
            self.dimensions if "pca" in pipeline.steps else unused,
            self.dct_fractions if {"dct", "block_dct"} & set(pipeline.steps) else unused,
            rbf_configs if pipeline.classifier == "rbf" else unused,
        )
        require(
            all(axes),
            f"The pipeline {pipeline.name} has no hyperparameter combination to evaluate. Give "
            f"each of these settings at least one value: dimensions={self.dimensions}, "
            f"dct_fractions={self.dct_fractions}, spreads={self.spreads}, centres={self.centres}.",
        )
        return [Trial(pipeline, *point) for point in dict.fromkeys(product(*axes))]
