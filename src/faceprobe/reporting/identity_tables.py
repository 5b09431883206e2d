"""Builds tables of the identities with the lowest mAP and the most misclassifications."""

import pandas as pd

from faceprobe.evaluation.result_specs import RETRIEVAL
from faceprobe.reporting.differences import average_outcomes
from faceprobe.reporting.labels import DisplayNames
from faceprobe.reporting.studies import Study
from faceprobe.reporting.tables import Heading, Score, Table
from faceprobe.runs.results import CONFUSIONS_FILENAME, QUERY_SCORES_FILENAME, read_csv

_MAX_ROWS_PER_STUDY = 5
_HEADINGS = {"person": Heading("Identity"), "taken for": Heading("Predicted as")}


def build_hardest_identities_table(studies: list[Study], display_names: DisplayNames) -> Table:
    """Return a table of the 5 identities with the lowest retrieval mAP on each data set.

    The scores come from only the first method of the oldest `retrieve` job on that data set.
    """
    rows = []
    for study in (study for study in studies if study.result_spec.name == RETRIEVAL.name):
        variant = study.variants[0]
        method, distance = variant.scores.iloc[0][["method", "distance"]]
        queries = read_csv(variant.jobs[0].directory / QUERY_SCORES_FILENAME)
        queries = queries[(queries.method == method) & (queries.distance == distance)]
        scores = average_outcomes(queries, "map", ["identity"]).value.nsmallest(_MAX_ROWS_PER_STUDY)
        rows += [
            {
                "dataset": display_names.make_cell(study.dataset),
                "method": display_names.make_cell(variant.label),
                "person": identity,
                "mAP": Score(score),
            }
            for identity, score in scores.items()
        ]
    caption = "The identities with the lowest mAP in the first job, in percent."
    return Table("hardest_people", caption, rows, headings=_HEADINGS)


def build_confused_identities_table(studies: list[Study], display_names: DisplayNames) -> Table:
    """Return a table of the 5 most frequent misclassifications on each data set.

    A row has a true identity, the identity predicted instead, and the number of misclassified
    images, summed over all training jobs on that data set.
    """
    rows = []
    for study in studies:
        # A job that is being extended has no checksum for the file, which may be out of date.
        paths = [
            job.directory / CONFUSIONS_FILENAME
            for variant in study.variants
            for job in variant.jobs
            if CONFUSIONS_FILENAME in job.record.checksums
        ]
        tables = [table for path in paths if path.exists() and len(table := read_csv(path))]
        if tables:
            counts = pd.concat(tables).groupby(["identity", "predicted"]).images.sum()
            dataset = display_names.make_cell(study.dataset)
            rows += [
                {"dataset": dataset, "person": identity, "taken for": predicted, "times": count}
                for (identity, predicted), count in counts.nlargest(_MAX_ROWS_PER_STUDY).items()
            ]
    caption = "The most frequent misclassifications, over all training runs."
    return Table("confused_people", caption, rows, headings=_HEADINGS)
