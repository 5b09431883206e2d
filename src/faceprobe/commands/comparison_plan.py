"""Derives the methods, trials and job settings of `faceprobe compare` from its command line."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from math import prod
from typing import Any

from faceprobe.commands.job_batches import BatchLauncher, JobSettings
from faceprobe.config.comparison_schema import MAX_SEED_COUNT, CompareConfig
from faceprobe.config.search_space import SearchSpace
from faceprobe.config.unused_settings import get_setting
from faceprobe.data.packed_splits import VALIDATION_FRACTION
from faceprobe.data.sources.pairs import get_pair_list_name
from faceprobe.errors import require
from faceprobe.evaluation.result_specs import TRAINING
from faceprobe.formatting import format_count
from faceprobe.reporting.sequential import Look, plan_looks
from faceprobe.resources import get_global_rank
from faceprobe.runs.fingerprint import flatten_config

_MAX_METHOD_COUNT = 64
_DEFAULT_TEST_FRACTION = 0.3
# These settings decide what is tested and how runs are paired, so all methods must share them.
_SHARED_SECTIONS = (
    *("seed", "dataset", "split", "pairs", "name", "output_dir"),
    *("tuning", "max_seeds", "margin", "metric", "optimized_metric", "baseline"),
)


@dataclass(frozen=True)
class ComparisonPlan:
    """Everything about a comparison that is fixed before its first job.

    Attributes:
        cfg: The baseline's resolved settings.
        methods: Each method's values of the swept settings, by its label. The baseline is first.
        space: The trials that each method gets.
        metric_key: The metric on which the methods are compared.
        tuning_metric_key: The validation metric that selects each method's best trial.
        test_fraction: The fraction of each identity's images that is locked. None for a pair list.
        looks: The seed counts at which the difference is tested.
        unused_keys: The tuned settings that each method lacks, by its label.
    """

    cfg: CompareConfig
    methods: dict[str, dict[str, str]]
    space: SearchSpace
    metric_key: str
    tuning_metric_key: str
    test_fraction: float | None
    looks: list[Look]
    unused_keys: dict[str, list[str]] = field(default_factory=dict)

    @property
    def tuning_seeds(self) -> range:
        """The seeds of each trial. No confirmation run can have one of them."""
        start = self.cfg.seed + MAX_SEED_COUNT
        return range(start, start + self.cfg.tuning.seed_count)

    @property
    def tuning_settings(self) -> dict[str, Any]:
        """The settings of every tuning job, which keep it from the test data."""
        settings = self._shared_settings | {"checkpoints.keep": False}
        if self.cfg.pairs:
            settings |= {"pairs": [], "checkpoints.monitor": None, "checkpoints.mode": None}
        if self.cfg.split.train == "all":  # That would leave tuning no validation set.
            settings["split.train"] = 1 - VALIDATION_FRACTION
        return settings

    @property
    def confirmation_settings(self) -> dict[str, Any]:
        """The settings of every confirmation job."""
        return self._shared_settings | ({"split.validate_on": "test"} if self.test_fraction else {})

    @property
    def _shared_settings(self) -> dict[str, Any]:
        return {"split.test": self.test_fraction} if self.test_fraction else {}

    def describe_job_counts(self) -> str:
        """Return a sentence with the minimum and maximum number of jobs."""
        method_count, seed_count = len(self.methods), len(self.tuning_seeds)
        trial_counts = (
            self.space.trial_count,
            self.space.trial_count + self.cfg.tuning.max_extensions,
        )
        looks = self.looks[0], self.looks[-1]
        min_count, max_count = (
            method_count * (trial_count * seed_count + look.seed_count)
            for trial_count, look in zip(trial_counts, looks, strict=True)
        )
        return (
            f"Comparing {method_count} methods takes {_format_range(min_count, max_count, 'job')}. "
            f"Each method gets {_format_range(*trial_counts, 'trial')} of "
            f"{format_count(seed_count, 'seed')}, "
            f"then {_format_range(looks[0].seed_count, looks[1].seed_count, 'fresh seed')}."
        )


def _format_range(minimum: int, maximum: int, noun: str) -> str:
    return f"{minimum:,} to " * (minimum != maximum) + format_count(maximum, noun)


def plan_comparison(launcher: BatchLauncher) -> ComparisonPlan:
    """Return the plan for the command line of `launcher`, or raise `UserError` if it is unfair."""
    require(
        get_global_rank() is None,
        "compare starts its own jobs, so run it as one process: with trainer.devices for several "
        "devices, or hydra/launcher=submitit_slurm for a cluster.",
    )
    methods = _list_methods(launcher.invocation.sweep_values)
    configs = {label: _resolve_job(launcher, swept, {}) for label, swept in methods.items()}
    baseline = _find_baseline(methods, next(iter(configs.values())).baseline)
    methods, cfg = {baseline: methods[baseline]} | methods, configs[baseline]

    space = _build_search_space(cfg, list(configs.values()), methods[baseline].keys())
    metric_key, tuning_metric_key = _select_metrics(cfg)
    uses_pairs = _is_pair_metric(metric_key)
    test_fraction = cfg.split.test or (None if uses_pairs else _DEFAULT_TEST_FRACTION)
    looks = plan_looks(cfg.max_seeds)
    plan = ComparisonPlan(cfg, methods, space, metric_key, tuning_metric_key, test_fraction, looks)
    unused_keys = {}
    for label, swept in methods.items():  # An invalid job is refused now, not after tuning.
        for settings in (plan.tuning_settings, plan.confirmation_settings):
            job = _resolve_job(launcher, swept, settings | space.list_trials()[0])
        unused_keys[label] = [key for key in space.values if key not in job.context.overrides]
    return replace(plan, unused_keys=unused_keys)


def _build_search_space(
    cfg: CompareConfig, method_configs: list[CompareConfig], swept_keys: Collection[str]
) -> SearchSpace:
    tuned_values, rate_key = flatten_config(cfg.tuning.space), cfg.tuning.rate_key
    for key in (rate_key, *tuned_values):
        require(
            key not in swept_keys and key.partition(".")[0] not in _SHARED_SECTIONS,
            f"{key} cannot be tuned: it names the methods, or selects the test data. To set the "
            f"learning rates that every method tries, write tuning.space.{rate_key}=0.01,0.1.",
        )
        require(
            key not in tuned_values.keys() & cfg.context.overrides.keys(),
            f"{key} is set both by itself and in tuning.space. Remove one of them.",
        )
    rates = [get_setting(config.to_dict(), rate_key) for config in method_configs]
    require(
        rate_key in tuned_values or all(isinstance(rate, int | float) for rate in rates),
        f"tuning.rate_key={rate_key} is not a numeric setting of every method.",
    )
    return SearchSpace.from_settings(tuned_values, cfg.tuning.trial_count, rates, rate_key)


def _resolve_job(
    launcher: BatchLauncher, swept: dict[str, str], values: dict[str, Any]
) -> CompareConfig:
    cfg = launcher.resolve_settings(JobSettings(swept, values))
    assert isinstance(cfg, CompareConfig)
    return cfg


def _list_methods(sweep_values: Mapping[str, list[str]]) -> dict[str, dict[str, str]]:
    for key in sweep_values:
        require(
            key.partition(".")[0] not in _SHARED_SECTIONS,
            f"{key} cannot be swept in compare. Comma-separated values name the methods, which "
            "share their data and seeds. max_seeds limits the number of seeds.",
        )
    method_count = prod(len(set(values)) for values in sweep_values.values())
    require(
        2 <= method_count <= _MAX_METHOD_COUNT,
        f"compare needs 2 to {_MAX_METHOD_COUNT} methods, not {method_count:,}. Name them with "
        "comma-separated values, as in activation=relu,ab_relu.",
    )
    methods = (
        dict(zip(sweep_values, values, strict=True)) for values in product(*sweep_values.values())
    )
    return {", ".join(_format_term(*item) for item in swept.items()): swept for swept in methods}


def _format_term(key: str, value: str) -> str:
    """Return a config group's choice by itself, as in `relu`, and another value with its key."""
    value = value.strip("'\"")
    return (
        value
        if "." not in key and value.isidentifier() and value not in ("true", "false", "null")
        else f"{key}={value}"
    )


def _find_baseline(methods: dict[str, dict[str, str]], requested: str | None) -> str:
    """Return the label of the first method that has every comma-separated term of `requested`."""
    terms = {term.strip() for term in requested.split(",")} if requested else set()
    matches = [
        label
        for label, swept in methods.items()
        if terms <= {*label.split(", "), *swept.values(), *map("=".join, swept.items())}
    ]
    require(matches, f"baseline={requested} matches none of the methods: {'; '.join(methods)}.")
    return matches[0]


def _select_metrics(cfg: CompareConfig) -> tuple[str, str]:
    """Return the keys of the metric that is compared, and of the one that tuning optimizes."""
    default = f"{get_pair_list_name(cfg.pairs[0])}/accuracy" if cfg.pairs else "val_error"
    key, *others = cfg.metric or [default]
    require(not others, f"compare tests one metric, not {cfg.metric}. Its tables show the others.")
    tuning_key = "val_error" if _is_pair_metric(key) else key
    if "optimized_metric" not in cfg.context.derived_keys:
        tuning_key = cfg.optimized_metric
    for setting, name in (("metric", key), ("optimized_metric", tuning_key)):
        metric = TRAINING.get_metric(name)
        require(
            metric.spec.direction and metric.is_percent and name != "train_error",
            f"{setting}={name} is not a validation score in percent, such as val_error or map.",
        )
    require(
        not _is_pair_metric(tuning_key),
        f"optimized_metric={tuning_key} would tune on the test pairs. Use val_error or map.",
    )
    return key, tuning_key


def _is_pair_metric(key: str) -> bool:
    return TRAINING.get_metric(key).spec.resampling_unit == "fold"
