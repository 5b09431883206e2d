"""Evaluates 1:1 verification of templates, as in IJB-B and IJB-C."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from faceprobe.data.sources.ijb import read_image_list
from faceprobe.data.sources.template_pair_list import TemplatePairs, read_template_pairs
from faceprobe.evaluation.data_source import DataSource
from faceprobe.evaluation.intervals import (
    compute_pseudovalues,
    summarize_outcomes,
)
from faceprobe.evaluation.protocol import Embeddings, EvaluationProtocol, ProtocolInputs, Scores
from faceprobe.evaluation.rates import ROC_FILENAME, build_roc_table, describe_unmeasurable_rates
from faceprobe.evaluation.result_specs import TEMPLATE_VERIFICATION
from faceprobe.evaluation.template_faces import TemplateFaces, load_template_faces, locate_ijb_files
from faceprobe.matching.distances import Device
from faceprobe.matching.operating_points import OperatingPoint
from faceprobe.matching.templates import compute_listed_distances, pool_templates
from faceprobe.matching.thresholds import is_far_measurable, validate_false_accept_rate
from faceprobe.runs.results import PSEUDOVALUE_SUFFIX, Row
from faceprobe.storage.digests import compute_array_digest

DEFAULT_FALSE_ACCEPT_RATES = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)


@dataclass(frozen=True, kw_only=True)
class TemplateVerificationInputs(ProtocolInputs):
    """The images of T templates, and the pairs of templates to compare.

    Attributes:
        templates: The images in `faces`, with their weights in the templates.
        template_ids: (T,) each template's ID in the lists.
        pairs: Each pair's two template indices, and whether it is genuine.
        labels: (T,) each template's identity label.
    """

    templates: TemplateFaces
    template_ids: np.ndarray
    pairs: TemplatePairs
    labels: np.ndarray


@dataclass(frozen=True)
class TemplateVerificationProtocol(EvaluationProtocol):
    """Pools each template's embeddings, and scores the true accept rate of the template pairs.

    Attributes:
        false_accept_rates: The false accept rates, as fractions, at which to report TAR@FAR.
        device: The GPU on which to compute the distances. None means the CPU.
    """

    result_spec = TEMPLATE_VERIFICATION

    false_accept_rates: Sequence[float] = DEFAULT_FALSE_ACCEPT_RATES
    device: Device = None

    def __post_init__(self) -> None:
        for rate in self.false_accept_rates:
            validate_false_accept_rate(rate)

    def load_inputs(self, source: DataSource) -> TemplateVerificationInputs:
        """Read the lists of `source.dataset`, and check the images of its templates."""
        files = locate_ijb_files(source)
        images = read_image_list(files)
        template_ids = np.unique(images.template_ids)
        pairs = read_template_pairs(files.get_list_path("template_pair_label.txt"), template_ids)
        labels = infer_identity_labels(pairs, len(template_ids))
        templates = load_template_faces(source, images, template_ids, list(map(str, labels)))
        impostor_count = int(np.count_nonzero(~pairs.is_genuine))
        return TemplateVerificationInputs(
            faces=templates.faces,
            templates=templates,
            template_ids=template_ids,
            pairs=pairs,
            labels=labels,
            fingerprints={
                "assignment": compute_array_digest(*pairs, images.template_ids, images.media_ids),
                "pooling": templates.compute_fingerprint(),
            },
            facts={"pairs": len(pairs.is_genuine), "templates": len(template_ids)},
            notes=describe_unmeasurable_rates(
                self.false_accept_rates, impostor_count, "impostor pair"
            ),
        )

    def list_probe_indices(self, inputs: TemplateVerificationInputs) -> np.ndarray:
        """Return the indices of the images of each pair's second template."""
        return inputs.templates.list_image_indices(np.flatnonzero(np.bincount(inputs.pairs.second)))

    def list_sample_attributes(self, inputs: TemplateVerificationInputs) -> pd.DataFrame:
        """Return no columns, because the lists give a template no attributes."""
        return pd.DataFrame()

    def compute_scores(
        self, inputs: TemplateVerificationInputs, embeddings: Sequence[Embeddings]
    ) -> Scores:
        """Return TAR@FAR with its confidence interval, and the ROC, for each of `embeddings`.

        The `outcomes` have a row for each genuine pair, and a row for each identity, which holds
        only the pseudovalues of its impostor pairs.
        """
        rows, outcomes, curves = [], [], []
        for item in embeddings:
            distances = self._compute_distances(inputs, item)
            genuine, impostor = (
                distances[inputs.pairs.is_genuine],
                distances[~inputs.pairs.is_genuine],
            )
            impostor.sort()
            table = self._build_outcomes(inputs, distances, impostor)
            metric_rows: list[Row] = [
                summarize_outcomes(table, self.result_spec.get_metric(format_tar_name(rate)))
                for rate in dict.fromkeys(self.false_accept_rates)
            ]
            counts = {
                "genuine_pairs": len(genuine),
                "impostor_pairs": len(impostor),
                "templates": len(inputs.template_ids),
                "images": len(item.vectors),
            }
            metric_rows += [{"metric": name, "value": count} for name, count in counts.items()]
            rows += [{"method": item.method, "distance": item.distance} | r for r in metric_rows]
            outcomes.append(table.assign(method=item.method))
            curves.append(build_roc_table(item.method, genuine, impostor))
        tables = {ROC_FILENAME: pd.concat(curves)}
        return Scores(rows=rows, outcomes=pd.concat(outcomes), tables=tables)

    def _compute_distances(
        self, inputs: TemplateVerificationInputs, item: Embeddings
    ) -> np.ndarray:
        matrix, (first, second, _) = inputs.templates.pooling_matrix, inputs.pairs
        probes = references = pool_templates(matrix, item.vectors)
        if item.undegraded_vectors is not None:
            references = pool_templates(matrix, item.undegraded_vectors)
        return compute_listed_distances(
            references, first, probes, second, item.distance, self.device
        )

    def _build_outcomes(
        self, inputs: TemplateVerificationInputs, distances: np.ndarray, sorted_impostor: np.ndarray
    ) -> pd.DataFrame:
        """Return the per-sample scores at each measurable rate, given all pairs' `distances`."""
        (first, second, is_genuine), labels = inputs.pairs, inputs.labels
        genuine_indices, identities = np.flatnonzero(is_genuine), np.arange(labels.max() + 1)
        genuine, weights = distances[genuine_indices], np.ones(len(genuine_indices))
        id_pairs = inputs.template_ids[[first[genuine_indices], second[genuine_indices]]].T
        table = pd.DataFrame(
            {
                "path": [f"{a} {b}" for a, b in id_pairs.tolist()]
                + ["impostors"] * len(identities),
                "identity": np.concatenate([labels[first[genuine_indices]], identities]),
            }
        )

        def count_by_identity(selection: np.ndarray | slice) -> np.ndarray:
            counts = sum(
                np.bincount(side[selection], minlength=len(labels)) for side in (first, second)
            )
            return np.bincount(labels, counts)

        impostor_counts = count_by_identity(slice(None)) - count_by_identity(genuine_indices)
        for rate in self.false_accept_rates:
            if not is_far_measurable(rate, len(sorted_impostor)):
                continue
            point = OperatingPoint.from_distances(genuine, weights, sorted_impostor, rate)
            accepted = np.flatnonzero(distances < point.threshold)
            false_accept_counts = count_by_identity(accepted[~is_genuine[accepted]])
            influences = np.append(
                point.compute_genuine_influences(genuine, weights),
                point.compute_impostor_influences(false_accept_counts, impostor_counts),
            )
            name = format_tar_name(rate)
            table[name] = pd.Series(100.0 * (genuine < point.threshold))
            table[name + PSEUDOVALUE_SUFFIX] = compute_pseudovalues(
                point.true_accept_rate, influences, np.ones(len(table))
            )
        return table


def infer_identity_labels(pairs: TemplatePairs, template_count: int) -> np.ndarray:
    """Return a (T,) label for each template, equal for those that genuine `pairs` connect."""
    from scipy import sparse  # Only sets of templates need this slow import.

    indices = np.flatnonzero(pairs.is_genuine)
    edges = np.ones(len(indices), bool), (pairs.first[indices], pairs.second[indices])
    graph = sparse.csr_array(edges, shape=(template_count, template_count))
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def format_tar_name(rate: float) -> str:
    """Return the name of the metric for the true accept rate at the false accept `rate`."""
    return f"true_accepts_at_{rate:g}"
