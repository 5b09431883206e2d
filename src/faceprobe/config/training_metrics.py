"""Collects the declarations of a training job's metrics, including those of the user's own code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from faceprobe.data.sources.pairs import get_pair_list_name
from faceprobe.errors import require
from faceprobe.evaluation.result_specs import TRAINING
from faceprobe.models.components import TARGET_KEY
from faceprobe.runs.metric_specs import MetricSpec, ResultSpec
from faceprobe.runs.user_code import import_target


def build_training_result_spec(config: Mapping[Any, Any]) -> ResultSpec:
    """Return the declaration of the built-in, benchmark and custom metrics of a job's `config`."""
    names = {name: name for name in list_benchmark_names(config)}
    return TRAINING.expand_names(names).with_metrics(list_custom_metrics(config))


def list_benchmark_names(config: Mapping[Any, Any]) -> list[str]:
    """Return the name of each list in `config["pairs"]`, which prefixes its metrics."""
    paths = [pairs] if isinstance(pairs := config["pairs"], str) else pairs or ()
    return [get_pair_list_name(Path(str(path))) for path in paths]


def list_custom_metrics(config: Mapping[Any, Any]) -> list[MetricSpec]:
    """Return the metrics that a job's `config` adds to the built-in ones.

    They are the scores on each data set of a union, and the `metric_specs` attributes of the
    classes of its module and callbacks.
    """
    specs: list[MetricSpec] = []
    for name in config.get("datasets") or ():
        specs += [
            MetricSpec(f"{name}/val_error", "minimize", f"{name} validation error", is_binary=True),
            MetricSpec(f"{name}/map", "maximize", f"{name} mAP"),
        ]
    for node in (config["module"], *(config["callbacks"] or {}).values()):
        if isinstance(node, Mapping) and (target := node.get(TARGET_KEY)):
            declared = getattr(import_target(target), "metric_specs", ())
            require(
                isinstance(declared, list | tuple)
                and all(isinstance(spec, MetricSpec) for spec in declared),
                f"{target}.metric_specs must be a list of faceprobe.MetricSpec, not {declared!r}.",
            )
            specs += declared
    return specs
