"""The pydantic models that validate the settings of `faceprobe compare`."""

from typing import Annotated, Any

from pydantic import Field

from faceprobe.config.base_schema import BaseSchema, PositiveInt
from faceprobe.config.training_schema import TrainConfig
from faceprobe.field_traits import OptionTraits, Trait

MAX_SEED_COUNT = 1000


class TuningConfig(BaseSchema):
    """The `tuning` settings: the budget and the search space that every method gets."""

    trial_count: PositiveInt | None
    seed_count: Annotated[int, Field(ge=1, le=MAX_SEED_COUNT)]
    space: Annotated[dict[str, Any], OptionTraits(Trait.TEXT)]
    rate_key: str
    max_extensions: Annotated[int, Field(ge=0, le=20)]


class CompareConfig(TrainConfig):
    """The settings of `faceprobe compare`: those of its `train` jobs, and of the procedure."""

    job_command = "train"

    tuning: TuningConfig
    max_seeds: Annotated[int, Field(ge=2, le=MAX_SEED_COUNT)]
    margin: Annotated[float, Field(ge=0)]
