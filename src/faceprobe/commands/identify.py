"""`faceprobe identify`: scores 1:N identification of probes against a gallery."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

from faceprobe.commands.model_loading import resolve_descriptors
from faceprobe.commands.result import Result
from faceprobe.commands.scoring import SubsetScoringConfig, run_scoring_job
from faceprobe.commands.templates import adapt_to_pooling, has_templates, resolve_template_crop
from faceprobe.config.base_schema import OneOrMany, PositiveInt
from faceprobe.config.nodes import ConfigGroups, ConfigNode, drop_null_values
from faceprobe.config.unused_settings import UnusedSetting, declare_unused
from faceprobe.data.gallery_splits import GallerySplitConfig
from faceprobe.evaluation.identification import IdentificationProtocol
from faceprobe.field_traits import Trait
from faceprobe.models.hardware import choose_device


class IdentifyConfig(SubsetScoringConfig):
    """The settings of `faceprobe identify`."""

    default_backbone = "mobilefacenet"
    result_spec = IdentificationProtocol.result_spec
    list_groups: ClassVar = {"descriptors": "descriptor"}
    unused_keys = ("dataset.queries_per_person",)

    descriptors: OneOrMany[str]
    ks: OneOrMany[PositiveInt]
    false_accept_rates: OneOrMany[float] | None
    split: GallerySplitConfig
    gpu_ranking: Annotated[bool, Trait.UNHASHED]

    @classmethod
    def resolve_before_model(cls, config: ConfigNode, groups: ConfigGroups) -> None:
        """Default `crop.method` to `none` for the data sets whose faces need no detector."""
        if has_templates(config):
            resolve_template_crop(config)
        elif config["dataset"].get("layout") == "tinyface":
            config["crop"] = {"method": "none"} | drop_null_values(config["crop"])

    def iter_unused_settings(self) -> Iterator[UnusedSetting]:
        """Yield the inherited unused settings, and those that filter images if lists name them."""
        yield from super().iter_unused_settings()
        if self.dataset.has_templates:
            keys = "dataset.duplicates", "dataset.cropped", "dataset.find_named_face"
            yield from declare_unused(keys, "every image of a template is scored", ["dataset"])


def identify(cfg: IdentifyConfig) -> Result:
    """Score each feature type in `cfg.descriptors` by searching a gallery for each probe."""
    device = choose_device(cfg.device) if cfg.gpu_ranking else None
    protocol = IdentificationProtocol(cfg.ks, cfg.false_accept_rates, cfg.split, device)
    descriptors = adapt_to_pooling(resolve_descriptors(cfg, cfg.descriptors), cfg.dataset)
    return run_scoring_job(cfg, protocol, descriptors)
