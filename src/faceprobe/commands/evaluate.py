"""`faceprobe evaluate`: scores a model with a user-defined `EvaluationProtocol` subclass."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from faceprobe.commands.jobs import JobSpec
from faceprobe.commands.model_loading import get_code_versions, resolve_descriptors
from faceprobe.commands.result import Result
from faceprobe.commands.scoring import SubsetScoringConfig, run_scoring_job
from faceprobe.config.base_schema import OneOrMany
from faceprobe.config.component_schemas import ComponentConfig
from faceprobe.config.nodes import ConfigGroups, ConfigNode
from faceprobe.config.unused_settings import UnusedSetting
from faceprobe.errors import require
from faceprobe.evaluation.protocol import EvaluationProtocol
from faceprobe.evaluation.retrieval import RetrievalProtocol
from faceprobe.models.components import TARGET_KEY
from faceprobe.runs.metric_specs import ResultSpec
from faceprobe.runs.user_code import import_target


class EvaluateConfig(SubsetScoringConfig):
    """The settings of `faceprobe evaluate`."""

    default_backbone = "mobilefacenet"
    list_groups: ClassVar = {"descriptors": "descriptor"}

    protocol: ComponentConfig
    descriptors: OneOrMany[str]

    @classmethod
    def find_result_spec(cls, config: Mapping[Any, Any]) -> ResultSpec | None:
        """Return the metrics declared by the class `protocol._target_`, or None if that is unset.

        The returned `ResultSpec` is named `evaluate_` plus the class's name in lowercase.
        """
        if not (target := config["protocol"].get(TARGET_KEY)):
            return None
        protocol_class = import_target(target)
        require(
            isinstance(protocol_class, type)
            and issubclass(protocol_class, EvaluationProtocol)
            and isinstance(getattr(protocol_class, "result_spec", None), ResultSpec),
            f"protocol.{TARGET_KEY}={target} must be a subclass of faceprobe.EvaluationProtocol "
            "whose attribute result_spec is a ResultSpec.",
        )
        suffix = re.sub(r"\W", "_", protocol_class.__name__.lower())
        return replace(protocol_class.result_spec, name=f"evaluate_{suffix}")

    @classmethod
    def resolve_before_model(cls, config: ConfigNode, groups: ConfigGroups) -> None:
        """Fill in the `protocol` settings, and default `optimized_metric` to its primary metric."""
        require(
            groups.is_selected("protocol", config["protocol"]),
            "`faceprobe evaluate` needs an evaluation protocol. Define it in "
            "DIR/protocol/NAME.yaml, and add protocol=NAME --config-dir DIR.",
        )
        config["protocol"] = groups.resolve_component("protocol", config["protocol"])
        if config["optimized_metric"] is None:
            config["optimized_metric"] = cls.get_default_metric(config)

    def iter_unused_settings(self) -> Iterator[UnusedSetting]:
        """Yield the inherited unused settings, and the one that only retrieval reads."""
        yield from super().iter_unused_settings()
        if not issubclass(self.protocol.to_spec("protocol").factory, RetrievalProtocol):
            reason = f"protocol={self.protocol.name} is no RetrievalProtocol"
            yield UnusedSetting("dataset.queries_per_person", reason, ["protocol"])


def evaluate(cfg: EvaluateConfig) -> Result:
    """Score each feature type in `cfg.descriptors` with the user-defined `cfg.protocol`."""
    spec = cfg.protocol.to_spec("protocol")
    job_spec = JobSpec({"protocol": spec.name}, get_code_versions([spec]))
    descriptors = resolve_descriptors(cfg, cfg.descriptors)
    return run_scoring_job(cfg, spec.build(), descriptors, extra_spec=job_spec)
