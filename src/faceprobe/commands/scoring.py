"""Runs an evaluation as a job, for the commands `classify`, `evaluate`, `retrieve` and `verify`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from faceprobe.commands.faces import build_data_source
from faceprobe.commands.job_logging import log_results
from faceprobe.commands.job_summary import load_result, save_charts
from faceprobe.commands.jobs import (
    JobSpec,
    describe_dataset,
    open_job,
    write_excluded_images,
    write_results,
)
from faceprobe.commands.model_cost import record_model_cost
from faceprobe.commands.model_loading import (
    build_inference_config,
    describe_descriptors,
    describe_model,
    load_model_spec,
)
from faceprobe.commands.result import Result
from faceprobe.config.base_schema import OneOrMany
from faceprobe.config.schemas import ScoringConfig
from faceprobe.data.degradation_levels import parse_degradation_levels
from faceprobe.data.faces import FaceDataset
from faceprobe.data.trained_images import TrainedImages
from faceprobe.evaluation.protocol import Embeddings, EvaluationProtocol, run_protocol
from faceprobe.evaluation.result_specs import BUILT_IN_RESULT_SPECS, STORED_SPEC_KEY
from faceprobe.evaluation.subsets import SubsetScorer
from faceprobe.field_traits import Trait
from faceprobe.inference.descriptors import PIXELS, Descriptor
from faceprobe.inference.extraction import extract_features
from faceprobe.models.hardware import get_gpu_name
from faceprobe.runs.results import write_csv

type FigureWriter = Callable[[Path, FaceDataset, Any], Sequence[Path] | None]


class SubsetScoringConfig(ScoringConfig):
    """The settings of a command that can also score subgroups and degraded probes."""

    subgroup: Annotated[str | None, Trait.UNHASHED_IF_NULL] = None
    degradations: Annotated[OneOrMany[str] | None, Trait.UNHASHED_IF_NULL] = None


def run_scoring_job(
    cfg: ScoringConfig,
    protocol: EvaluationProtocol,
    descriptors: Sequence[Descriptor],
    save_figures: FigureWriter | None = None,
    extra_spec: JobSpec | None = None,
) -> Result:
    """Evaluate the model in `cfg` with `protocol`, then save, log and return the scores.

    If an identical job has already finished, its saved scores are returned instead.

    Args:
        cfg: The resolved settings. A `SubsetScoringConfig` can add scores for subgroups and for
            degraded probes.
        protocol: Loads the inputs and computes the scores.
        descriptors: The definitions of the feature vectors to compute for each image and to score.
        save_figures: Called with the job's directory, the images and the protocol's scores. It
            returns the figures that show faces, which are logged only with `logger.images=true`.
        extra_spec: Additional hashes and metadata to record for the job, or None.
    """
    subgroup, levels = None, []
    if isinstance(cfg, SubsetScoringConfig):
        subgroup, levels = cfg.subgroup, parse_degradation_levels(cfg.degradations or ())
    needs_model = any(descriptor.layer != PIXELS for descriptor in descriptors)
    model, stored = load_model_spec(cfg) if needs_model else None, cfg.context.stored_model
    excluded = stored.trained_images if stored else TrainedImages()
    if cfg.include_trained:  # No image is excluded, but shared identities are still reported.
        excluded = TrainedImages(identities=excluded.identities)
    inputs = protocol.load_inputs(build_data_source(cfg, excluded))
    subsets = SubsetScorer(protocol, inputs).with_subgroups(subgroup, cfg.dataset.name)
    subsets = subsets.with_degradations(levels, cfg.seed)

    result_spec = cfg.find_result_spec(cfg.to_dict())
    assert result_spec
    spec = describe_dataset(cfg, inputs.faces) | describe_model(cfg, model)
    spec |= describe_descriptors(cfg, descriptors) | (extra_spec or JobSpec())
    spec |= JobSpec(inputs=inputs.fingerprints | subsets.fingerprints, facts=inputs.facts)
    if result_spec.name not in BUILT_IN_RESULT_SPECS:
        spec |= JobSpec(facts={STORED_SPEC_KEY: result_spec.to_stored()})

    def embed(faces: FaceDataset) -> list[Embeddings]:
        features = extract_features(faces, model, descriptors, build_inference_config(cfg))
        return [
            Embeddings(descriptor.name, descriptor.distance, vectors)
            for descriptor, vectors in zip(descriptors, features, strict=True)
        ]

    with open_job(cfg, spec, gpu_name=get_gpu_name(cfg.device)) as job:
        if not job.record.finished:
            write_excluded_images(job, inputs.faces.excluded)
            embeddings = embed(inputs.faces)
            scores = run_protocol(protocol, inputs, embeddings)
            rows = [*scores.rows, *subsets.compute_rows(scores, embeddings, embed)]
            results = write_results(cfg, job, spec, rows)
            if result_spec.outcomes_filename:
                write_csv(job.directory / result_spec.outcomes_filename, scores.outcomes)
            for filename, table in scores.tables.items():
                write_csv(job.directory / filename, table)
            face_figures = save_figures and save_figures(job.directory, inputs.faces, scores)
            if model and result_spec.measures_cost:
                record_model_cost(job, model, descriptors, cfg.device, cfg.cache)
            save_charts(job, results)
            log_results(cfg, job, results, face_figures or ())
            job.finish()
        return load_result(job, [*inputs.notes, *subsets.notes])
