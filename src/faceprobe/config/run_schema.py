"""The pydantic model for the settings that every command has, and their resolution context."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field, PrivateAttr

from faceprobe.config.base_schema import BaseSchema, OutputPath
from faceprobe.config.component_schemas import ComponentConfig
from faceprobe.config.nodes import ConfigGroups, ConfigNode
from faceprobe.config.report_schema import ComparisonSchema
from faceprobe.config.unused_settings import UnusedSetting, declare_unused
from faceprobe.errors import require
from faceprobe.field_traits import UNHASHED_TEXT, OptionTraits, Trait, collect_traits
from faceprobe.models.components import TARGET_KEY
from faceprobe.runs.fingerprint import flatten_config
from faceprobe.runs.metric_specs import ResultSpec
from faceprobe.storage.cache import Cache
from faceprobe.storage.catalog import Catalog

if TYPE_CHECKING:
    from faceprobe.config.stored_model import StoredModel
    from faceprobe.models.backbones.base import Backbone

# The primary config that a job saves in order to be repeated.
REPEAT_CONFIG_NAME = "repeat"
_CSV_LOGGER_TARGET = "pytorch_lightning.loggers.CSVLogger"


@dataclass(frozen=True)
class ResolutionContext:
    """The objects and metadata collected while a job's default settings were filled in.

    Attributes:
        catalog: The built-in and the user's YAML files.
        derived_keys: The dotted keys that were left unset, and derived from other settings.
        overrides: The job's command-line overrides by key, which become columns of `results.csv`.
        is_single_job: Whether the job is known to run outside a sweep.
        swept_keys: The keys that vary in the job's sweep.
        tuned_keys: The keys whose values `faceprobe compare` selected for the job.
        job_count: The number of combinations of the sweep's discrete values; 1 outside a sweep.
        stored_model: The settings read from the checkpoint, gallery or exported ONNX file that
            provides the model. None if the model comes from none of these.
        meta_backbone: The backbone, possibly without weights, for looking up module names. None if
            the command uses no backbone.
        command_line: The arguments of the shell command that launched the job, or of one that is
            equivalent to the Python call. Empty if the caller composed the configuration.
    """

    catalog: Catalog = field(default_factory=Catalog)
    derived_keys: Collection[str] = ()
    overrides: Mapping[str, str] = field(default_factory=dict)
    is_single_job: bool = False
    swept_keys: Collection[str] = ()
    tuned_keys: Collection[str] = ()
    job_count: int = 1
    stored_model: StoredModel | None = None
    meta_backbone: Backbone | None = None
    command_line: Sequence[str] = ()


class RunConfig(BaseSchema):
    """The settings that every command has, such as `seed` and `output_dir`.

    A command's subclass adds fields, and overrides the class methods to compute their defaults.

    Attributes:
        default_backbone: The backbone's name if no `backbone`, checkpoint or gallery selects one.
        trains_model: Whether the command trains, and so accepts `backbone.freeze_until` and
            `backbone.batch_norm`.
        result_spec: The declaration of the command's metrics. None if it has no fixed metrics.
        list_groups: Maps each setting that lists YAML file names to the config group of those
            files, such as `{"descriptors": "descriptor"}`.
        multiple_choice_groups: The config groups that take a list of YAML files. A list of any
            other group is refused.
        job_command: For a command that chooses and launches jobs of another command, that one's
            name. Its function then takes a `BatchLauncher` after `cfg`.
        unused_keys: The inherited settings that the command never reads, and refuses if changed.
    """

    default_backbone: ClassVar[str] = "vggface"
    trains_model: ClassVar[bool] = False
    result_spec: ClassVar[ResultSpec | None] = None
    list_groups: ClassVar[Mapping[str, str]] = {}
    multiple_choice_groups: ClassVar[Collection[str]] = ()
    job_command: ClassVar[str | None] = None
    unused_keys: ClassVar[Collection[str]] = ()

    command: Annotated[str, Trait.UNHASHED]
    seed: Annotated[int, Field(ge=0, lt=2**32)]
    name: Annotated[str, UNHASHED_TEXT]
    output_dir: OutputPath
    data_dir: OutputPath
    model_dir: OutputPath
    cache_dir: OutputPath
    cache_limit_gb: Annotated[float, Field(ge=0), Trait.UNHASHED]
    logger: Annotated[
        dict[str, Any],
        Trait.UNHASHED,
        OptionTraits(project=Trait.TEXT, entity=Trait.TEXT, tags=Trait.STRICT_LIST),
    ] = Field(default={})
    _context: ResolutionContext = PrivateAttr(default_factory=ResolutionContext)

    @classmethod
    def resolve_before_model(cls, config: ConfigNode, groups: ConfigGroups) -> None:
        """Fill in command-specific defaults in `config`, in place, before the backbone is chosen.

        This hook does nothing unless a subclass overrides it.
        """

    @classmethod
    def resolve_after_model(
        cls, config: ConfigNode, groups: ConfigGroups, context: ResolutionContext
    ) -> None:
        """Fill in the defaults in `config` that depend on the backbone in `context`, in place.

        This hook does nothing unless a subclass overrides it.
        """

    @classmethod
    def find_result_spec(cls, config: Mapping[Any, Any]) -> ResultSpec | None:
        """Return the declaration of the metrics that a job with `config` computes, or None.

        None means that the command computes no scores, or that its protocol is not selected yet.
        """
        return cls.result_spec

    @classmethod
    def get_default_metric(cls, config: Any) -> str | None:
        """Return the metric that a sweeper optimizes if `optimized_metric` is not set.

        It is the primary metric of a job with `config`, or None if that job declares no metrics.
        """
        result_spec = cls.find_result_spec(config)
        return result_spec.default_objective_key if result_spec else None

    @classmethod
    def select_hashed_settings(cls, config: ConfigNode) -> dict[str, Any]:
        """Return the settings in `config` that determine a job's results, by dotted key.

        They are part of the hash that identifies the job. Settings such as `output_dir` are
        omitted.
        """
        is_hashed = collect_traits(cls).is_hashed
        return {
            key: value for key, value in flatten_config(config).items() if is_hashed(key, value)
        }

    def iter_unused_settings(self) -> Iterator[UnusedSetting]:
        """Yield the settings that this job would not use, whether or not the user changed them.

        A subclass yields those that depend on its other settings, after its base classes'.
        """
        # `name` is checked before it is generated.
        keys = [key for key in self.unused_keys if key != "name"]
        has_tracker = self.logger and self.logger.get(TARGET_KEY) != _CSV_LOGGER_TARGET
        if "logger" in keys and not has_tracker:
            keys.remove("logger")  # `logger=null` and `logger=csv` describe what the job does.
        yield from declare_unused(keys, f"`faceprobe {self.command}` does not read it")
        if self.context.is_single_job and "optimized_metric" in type(self).model_fields:
            keys = ["optimized_metric", *ComparisonSchema.model_fields]
            reason = "it is for a sweep (-m) or its report, which a single job does not write"
            yield from declare_unused(keys, reason)

    def read_same_as(self, kind: str, name: str) -> list[str]:
        """Return the `same_as` hashes of the component `name` in the config group `kind`."""
        node = getattr(self, kind, None)
        if isinstance(node, ComponentConfig) and node.name == name and node.same_as:
            return node.same_as
        hashes = (
            ConfigGroups(self.context.catalog, {}).read_if_exists(kind, name).get("same_as", [])
        )
        return list(map(str, hashes if isinstance(hashes, list) else [hashes]))

    @property
    def context(self) -> ResolutionContext:
        """The objects collected while defaults were filled in, such as the loaded checkpoint."""
        return self._context

    def with_context(self, **attributes: Any) -> Self:
        """Return a copy of these settings whose `context` has the given `attributes`."""
        copy = self.model_copy()
        copy._context = replace(self._context, **attributes)
        return copy

    @property
    def run_dir(self) -> Path:
        """The directory that holds a subdirectory for each job of this run."""
        return get_run_directory(self.output_dir, self.name)

    @cached_property
    def cache(self) -> Cache:
        """The on-disk cache of face crops and features, in `cache_dir`."""
        return Cache(self.cache_dir, self.cache_limit_gb)

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as JSON-compatible data."""
        return self.model_dump(mode="json", by_alias=True)


def get_run_directory(output_dir: Path, name: str) -> Path:
    """Return `output_dir / name`. Raises `UserError` unless `name` is one path component."""
    require(
        name not in ("", ".", "..") and not set(name) & set("/\\"),
        f"name must be a single directory name, not '{name}'. Put its parents in output_dir.",
    )
    return output_dir.expanduser() / name
