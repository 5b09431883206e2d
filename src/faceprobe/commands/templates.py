"""Adapts the settings of `verify` and `identify` to a data set of templates."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from faceprobe.config.errors import validate_config
from faceprobe.config.nodes import ConfigNode, drop_null_values
from faceprobe.data.sources.datasets import TEMPLATE_LAYOUT, DatasetConfig
from faceprobe.errors import require
from faceprobe.evaluation.result_specs import TEMPLATE_VERIFICATION
from faceprobe.evaluation.template_verification import DEFAULT_FALSE_ACCEPT_RATES, format_tar_name
from faceprobe.inference.descriptors import Descriptor


def has_templates(config: Mapping[Any, Any]) -> bool:
    """Return whether the unvalidated settings `config` select a data set of templates."""
    return config["dataset"].get("layout") == TEMPLATE_LAYOUT


def resolve_template_verification(config: ConfigNode) -> None:
    """Fill in the defaults of `faceprobe verify` for a data set of templates, in place."""
    require(
        not config["pairs"],
        f"dataset={config['dataset']['name']} has its own list of template pairs. Remove pairs.",
    )
    resolve_template_crop(config)
    if config["false_accept_rates"] is None:
        config["false_accept_rates"] = list(DEFAULT_FALSE_ACCEPT_RATES)
    rates = config["false_accept_rates"]
    rates = [
        validate_config(float, rate, "false_accept_rates: ")
        for rate in (rates if isinstance(rates, list) else [rates])
    ]
    require(rates, "false_accept_rates is empty. List at least one rate, such as 1e-4.")
    names, main_key = list(map(format_tar_name, rates)), TEMPLATE_VERIFICATION.main_key
    default_metric = main_key if main_key in names else names[0]
    config["optimized_metric"] = config["optimized_metric"] or default_metric


def resolve_template_crop(config: ConfigNode) -> None:
    """Set `crop.method` in `config` to `none`, because the listed landmarks align every face."""
    config["crop"] = {"method": "none"} | drop_null_values(config["crop"])
    require(
        config["crop"]["method"] == "none",
        f"dataset={config['dataset']['name']} is aligned to its listed landmarks, so no detector "
        f"runs. Remove crop={config['crop']['method']}.",
    )


def adapt_to_pooling(descriptors: Sequence[Descriptor], dataset: DatasetConfig) -> list[Descriptor]:
    """Return the `descriptors` with the scaling that `dataset.pooling_weights` needs, if any."""
    if not dataset.has_templates:
        return list(descriptors)
    scaling = "none" if "magnitude" in (dataset.pooling_weights or ()) else "unit"
    return [replace(descriptor, scaling=scaling) for descriptor in descriptors]
