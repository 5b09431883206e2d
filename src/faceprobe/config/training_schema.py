"""The pydantic models that validate the settings of `faceprobe train`."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

from faceprobe.config.base_schema import BaseSchema, ExpandedPath, OneOrMany, PositiveInt
from faceprobe.config.component_schemas import BackboneConfig, ComponentConfig
from faceprobe.config.nodes import ConfigGroups, ConfigNode
from faceprobe.config.report_schema import ComparisonSchema
from faceprobe.config.run_schema import ResolutionContext
from faceprobe.config.schemas import DataConfig, ModelConfig
from faceprobe.config.training_defaults import get_default_training_metric, resolve_training
from faceprobe.config.training_metrics import build_training_result_spec
from faceprobe.config.unused_settings import UnusedSetting, declare_unused
from faceprobe.data.sampling import SamplerConfig
from faceprobe.data.sources.datasets import DatasetConfig
from faceprobe.data.split_config import SplitConfig
from faceprobe.field_traits import INPUT_PATH, OptionTraits, Trait
from faceprobe.models.components import ComponentSpec
from faceprobe.runs.metric_specs import ResultSpec

_TRAINER_TRAITS = OptionTraits(
    max_epochs=Trait.UNHASHED,  # The job's record holds it, so that a job can be extended.
    enable_progress_bar=Trait.UNHASHED,
    enable_model_summary=Trait.UNHASHED,
    profiler=Trait.UNHASHED,
    log_every_n_steps=Trait.UNHASHED,
    default_root_dir=Trait.UNHASHED,
)


class TrainingBackboneConfig(BackboneConfig):
    """The `backbone` settings for training, which add layer freezing and the batch norm mode."""

    freeze_until: str | None
    batch_norm: Literal["train", "frozen"]


class HeadConfig(ComponentConfig):
    """The `head` settings, which select the module that computes the loss from the embeddings.

    `head.init` selects how the class centers are initialized. It is passed to the head's
    constructor only if that has a parameter `init`. `sample_rate` turns on Partial FC, and is
    no argument of the constructor.
    """

    sample_rate: Annotated[Annotated[float, Field(gt=0, le=1)] | None, Trait.UNHASHED_IF_NULL] = (
        None
    )

    @property
    def initialization(self) -> str | None:
        """How to initialize the head's class centers: `class_means` or `random`.

        None if `head.init` is unset, or if the head's constructor takes `init` itself.
        """
        spec = super().to_spec("head")
        return None if spec.has_parameter("init") else spec.options.get("init")

    def to_spec(self, kind: str = "head") -> ComponentSpec:
        """Return the `ComponentSpec` (name, `_target_` and options) that builds the head.

        The option `init` is omitted unless the head's constructor has such a parameter.
        """
        spec = super().to_spec(kind)
        if not spec.has_parameter("init"):
            spec.options.pop("init", None)
        return spec


class OptimizerConfig(ComponentConfig):
    """The `optimizer` settings: the optimizer's class and options, and its parameter groups.

    `head_lr` is the head's learning rate. Each backbone layer's learning rate is `layer_decay`
    times the next layer's. `no_decay` lists the kinds of parameters without weight decay.
    """

    head_lr: Annotated[float, Field(gt=0)]
    layer_decay: Annotated[Annotated[float, Field(gt=0, le=1)] | None, Trait.UNHASHED_IF_NULL] = (
        None
    )
    no_decay: OneOrMany[Literal["norm", "bias", "activation"]]


class SchedulerConfig(ComponentConfig):
    """The `scheduler` settings: the learning rate scheduler's class and options.

    It steps once per `interval`. `monitor` names the metric that `ReduceLROnPlateau` reads.
    """

    interval: Literal["step", "epoch"]
    monitor: str | None = None

    @property
    def is_constant(self) -> bool:
        """Whether the learning rate never changes, so that no scheduler is needed."""
        return self.name == "constant" and self.to_spec("scheduler").options in ({}, {"warmup": 0})

    @property
    def overwritten_options(self) -> tuple[str, ...]:
        """The `optimizer` options whose values the scheduler replaces, instead of scaling them."""
        spec = self.to_spec("scheduler")
        if not (isinstance(spec.factory, type) and issubclass(spec.factory, OneCycleLR | CyclicLR)):
            return ()
        rates = "lr", "head_lr", "layer_decay"
        return (*rates, "momentum") if spec.options.get("cycle_momentum", True) else rates


class AugmentConfig(BaseSchema):
    """The `augment` settings: the albumentations transforms applied to training images.

    `transforms` maps a name to a transform's `_target_` and options, or to None to disable it.
    """

    name: str
    transforms: dict[str, dict[str, Any] | None] = Field(default_factory=dict)


class CheckpointsConfig(BaseSchema):
    """The `checkpoints` settings, which control how training saves checkpoints.

    `keep=false` deletes them when the job finishes. `every_seconds` is the minimum interval between
    periodic saves. `best.ckpt` is the epoch with the `mode` (min or max) value of the metric
    `monitor`.
    """

    keep: bool
    every_seconds: Annotated[float, Field(ge=0)]
    monitor: str | None
    mode: Literal["min", "max"] | None


class TrainConfig(ModelConfig, DataConfig, ComparisonSchema):
    """The settings of `faceprobe train`.

    For `dataset=[a,b]`, `datasets` has the members of the union by name, and `dataset` has only the
    union's name and default crop method.
    """

    trains_model = True
    multiple_choice_groups = ("dataset", "callbacks")
    unused_keys = ("dataset.queries_per_person",)

    datasets: Annotated[dict[str, DatasetConfig] | None, Trait.UNHASHED_IF_NULL] = None
    optimized_metric: Annotated[str, Trait.UNHASHED]
    backbone: TrainingBackboneConfig
    head: HeadConfig
    module: Annotated[ComponentConfig | None, Trait.UNHASHED_IF_NULL]
    dropout: bool
    pairs: Annotated[OneOrMany[ExpandedPath], INPUT_PATH]
    optimizer: OptimizerConfig
    scheduler: Annotated[SchedulerConfig, OptionTraits(milestones=Trait.STRICT_LIST)]
    split: SplitConfig
    augment: AugmentConfig
    sampler: SamplerConfig
    batch_size: PositiveInt
    workers: Annotated[int, Field(ge=0), Trait.UNHASHED]
    preload: Annotated[bool, Trait.UNHASHED]
    gpu_ranking: Annotated[bool, Trait.UNHASHED]
    spread_gpus: Annotated[bool, Trait.UNHASHED]
    compile: Annotated[bool | Literal["auto"], Trait.UNHASHED]
    ks: OneOrMany[PositiveInt]
    distance: str
    trainer: Annotated[dict[str, Any], _TRAINER_TRAITS]
    callbacks: dict[str, dict[str, Any]]
    checkpoints: Annotated[CheckpointsConfig, Trait.UNHASHED]

    @property
    def crop_method(self) -> str | None:
        """The method that crops the training images, or None if `pairs` can have another."""
        return None if self.pairs else self.crop.method

    def iter_unused_settings(self) -> Iterator[UnusedSetting]:
        """Yield the inherited unused settings, and those that the chosen components override."""
        yield from super().iter_unused_settings()
        scheduler, optimizer = self.scheduler, self.optimizer.to_spec("optimizer")
        yield from declare_unused(
            [f"optimizer.{option}" for option in scheduler.overwritten_options],
            f"scheduler={scheduler.name} sets that value from its own options",
            ["scheduler"],
        )
        if scheduler.is_constant:
            reason = "the learning rate is constant"
            yield UnusedSetting("scheduler.interval", reason, ["scheduler"])
        if optimizer.options.get("weight_decay") == 0:
            yield UnusedSetting("optimizer.no_decay", "optimizer.weight_decay=0", ["optimizer"])
        if self.context.meta_backbone and not self.context.meta_backbone.batch_norms:
            reason = f"backbone={self.backbone.name} has no batch normalization"
            yield UnusedSetting("backbone.batch_norm", reason, ["backbone", "checkpoint"])
        head = self.head.to_spec("head")
        if head.name == "rbf" and head.options.get("centres") != "kmeans":
            yield UnusedSetting("head.centres_per_class", "head.centres is not kmeans", ["head"])
        if self.trainer["accelerator"] != "cuda":
            yield UnusedSetting("spread_gpus", "the job trains on a CPU", ["trainer"])
        if not self.checkpoints.monitor:
            reason = "no checkpoints.monitor selects a best epoch"
            yield UnusedSetting("checkpoints.mode", reason, ["checkpoints", "split", "pairs"])

    def list_datasets(self) -> list[DatasetConfig]:
        """Return the data sets to train on: the members of a union, or else `dataset` alone."""
        return list(self.datasets.values()) if self.datasets else [self.dataset]

    @classmethod
    def find_result_spec(cls, config: Mapping[Any, Any]) -> ResultSpec:
        """Return the built-in metrics, with those of the job's benchmarks, module and callbacks."""
        return build_training_result_spec(config)

    @classmethod
    def get_default_metric(cls, config: Any) -> str:
        """Return the metric that a sweeper optimizes if `optimized_metric` is not set.

        It is `val_error`. With `split.train=all` it is the verification accuracy on the first file
        in `pairs`, or `train_loss` if `pairs` is empty.
        """
        return get_default_training_metric(config)

    @classmethod
    def resolve_after_model(
        cls, config: ConfigNode, groups: ConfigGroups, context: ResolutionContext
    ) -> None:
        """Fill in the head, optimizer, scheduler and other training defaults in `config`."""
        assert context.meta_backbone
        resolve_training(config, groups, context.meta_backbone, context.stored_model)
