"""Declares the metrics and report table columns of the built-in commands.

The reporting package imports this module, so it imports none of the code that computes scores. A
custom evaluation protocol declares its `ResultSpec` in its own module instead, and each of its jobs
saves a copy for the report to read.
"""

from dataclasses import replace
from functools import partial

from faceprobe.evaluation.rates import ROC_FILENAME
from faceprobe.matching.metric_specs import RETRIEVAL_METRIC_SPECS
from faceprobe.runs.jobs import JobRecord
from faceprobe.runs.metric_specs import CurveSpec, MetricSpec, ResultSpec
from faceprobe.runs.results import QUERY_SCORES_FILENAME

_pair_metric_spec = partial(MetricSpec, resampling_unit="fold")

ROC_CURVE = CurveSpec(
    ROC_FILENAME,
    "ROC: the true accept rate against the false accept rate.",
    x_column="false_accept_rate",
    y_column="true_accept_rate",
    x_label="false accept rate",
    y_label="true accept rate (%)",
    is_logarithmic=True,
    x_factor=0.01,
)
OPEN_SET_CURVE = replace(
    ROC_CURVE,
    filename="open_set.csv",
    caption="Open-set identification: the true against the false positive identification rate.",
    x_label="FPIR",
    y_label="TPIR (%)",
)
CMC_CURVE = CurveSpec(
    "cmc.csv",
    "CMC: the percentage of probes whose mate is found within each rank.",
    x_column="rank",
    y_column="rate",
    x_label="rank",
    y_label="identification rate (%)",
    is_logarithmic=True,
)

TRAINING = ResultSpec(
    name="train",
    title="Scores after training",
    metrics=(
        MetricSpec("val_error", "minimize", "validation error", is_binary=True),
        MetricSpec("val_error_area", "minimize", "area under the validation error curve"),
        MetricSpec("val_loss", "minimize", "validation loss", unit=None),
        MetricSpec("train_error", "minimize", "training error"),
        MetricSpec("train_loss", "minimize", "training loss", unit=None),
        MetricSpec("train_loss_step", "minimize", "training loss by step", unit=None),
        MetricSpec("lr", None, "learning rate", unit=None),
        *RETRIEVAL_METRIC_SPECS,
        _pair_metric_spec("{name}/accuracy", "maximize", "{name} accuracy", is_binary=True),
        _pair_metric_spec("{name}/auc", "maximize", "{name} AUC"),
        _pair_metric_spec("{name}/equal_error_rate", "minimize", "{name} equal error rate"),
    ),
    headline_keys=("val_error", "held_out/map", "{name}/accuracy"),
    column_keys=("val_error", "map", "held_out/map", "{name}/accuracy"),
)
# A training job with `split.validate_on=test`, whose validation scores are on the locked test set.
TESTING = replace(
    TRAINING,
    name="test",
    title="Test scores after training",
    metrics=[
        replace(spec, display_name=spec.display_name.replace("validation", "test"))
        for spec in TRAINING.metrics
    ],
)
RETRIEVAL = ResultSpec(
    name="retrieve",
    title="Retrieval",
    metrics=RETRIEVAL_METRIC_SPECS,
    column_keys=(
        *("arp_at_1", "arp_at_5", "arp_at_{number}", "arr_at_{number}", "f_score_at_{number}"),
        *("anmrr_at_{number}", "anmrr", "map"),
    ),
    main_cutoff=10,
    label_columns=("distance",),
    outcomes_filename=QUERY_SCORES_FILENAME,
)
CLASSIFICATION = ResultSpec(
    name="classify",
    title="Classification",
    metrics=(
        MetricSpec("error", "minimize", is_binary=True),
        MetricSpec("false_rejects", "minimize"),
        MetricSpec("false_accepts", "minimize"),
    ),
)
VERIFICATION = ResultSpec(
    name="verify",
    title="Verification",
    metrics=(
        _pair_metric_spec("accuracy", "maximize", is_binary=True),
        _pair_metric_spec("auc", "maximize", "AUC"),
        _pair_metric_spec("equal_error_rate_by_fold", "minimize", "EER"),
        # The per-fold rate has a standard deviation, so tables prefer it.
        _pair_metric_spec("equal_error_rate", "minimize", superseded_by="equal_error_rate_by_fold"),
        _pair_metric_spec("true_accepts_at_{number}", "maximize", "TAR@FAR={number}"),
        # These are computed for subgroups, at one threshold that all subgroups share.
        _pair_metric_spec("shared_accuracy", "maximize", "accuracy, one threshold", is_binary=True),
        _pair_metric_spec("fmr_at_{number}", "minimize", "FMR@{number}", is_binary=True),
        _pair_metric_spec("fnmr_at_{number}", "minimize", "FNMR@{number}", is_binary=True),
    ),
    outcomes_filename=None,
    curves=(ROC_CURVE,),
    measures_cost=True,
)
# `verify` has two protocols, so the jobs of this one store their spec.
TEMPLATE_VERIFICATION = ResultSpec(
    name="verify_templates",
    title="Template verification",
    metrics=(
        MetricSpec("true_accepts_at_{number}", "maximize", "TAR@FAR={number}", is_binary=True),
    ),
    headline_keys=("true_accepts_at_0.0001",),
    curves=(ROC_CURVE,),
    measures_cost=True,
)
IDENTIFICATION = ResultSpec(
    name="identify",
    title="Identification",
    metrics=(
        MetricSpec("rank_{number}", "maximize", "rank-{number}", is_binary=True),
        MetricSpec("map", "maximize", "mAP"),
        MetricSpec("trapezoidal_map", "maximize", "trapezoidal mAP"),
        MetricSpec("tpir_at_fpir_{number}", "maximize", "TPIR@FPIR={number}", is_binary=True),
        # This is computed for subgroups, at one threshold that all subgroups share.
        MetricSpec("fpir_at_{number}", "minimize", "FPIR@{number}", is_binary=True),
    ),
    headline_keys=("rank_1",),
    column_keys=("rank_{number}", "map", "tpir_at_fpir_{number}"),
    curves=(CMC_CURVE, OPEN_SET_CURVE),
    measures_cost=True,
)
BUILT_IN_RESULT_SPECS = {
    spec.name: spec
    for spec in (TRAINING, TESTING, RETRIEVAL, CLASSIFICATION, VERIFICATION, IDENTIFICATION)
}
# Summaries of a protocol's main metric over the subgroups. The mean has that metric's direction.
SUBGROUP_MEAN = MetricSpec("group_mean", None, "mean")
SUBGROUP_SUMMARIES = (
    SUBGROUP_MEAN,
    MetricSpec("group_deviation", "minimize", "standard deviation"),
    MetricSpec("skewed_error_ratio", "minimize", "skewed error ratio", unit=None),
)
STORED_SPEC_KEY = "result_spec"  # In the facts of a job whose spec is not one of the above.
CUSTOM_METRICS_KEY = "metric_specs"  # In those of a training job whose own code declares metrics.


def find_result_spec(record: JobRecord) -> ResultSpec | None:
    """Return the `ResultSpec` that declares the metrics of the job that `record` describes.

    It is the copy saved in `record` if there is one, and otherwise the built-in declaration for the
    job's command. The result is None if the command computes no metrics.
    """
    if stored := record.facts.get(STORED_SPEC_KEY):
        return ResultSpec.from_stored(stored)
    if record.settings.get("split.validate_on"):
        return TESTING
    return BUILT_IN_RESULT_SPECS.get(record.command)
