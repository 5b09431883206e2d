"""The base class of the pydantic models for settings, and the field types that they share."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from faceprobe.field_traits import INPUT_PATH, UNHASHED_TEXT

type OneOrMany[T] = Annotated[
    list[T], BeforeValidator(lambda value: value if isinstance(value, list) else [value])
]
type ExpandedPath = Annotated[Path, AfterValidator(Path.expanduser)]
type InputPath = Annotated[ExpandedPath, INPUT_PATH]
type OutputPath = Annotated[ExpandedPath, UNHASHED_TEXT]
type PositiveInt = Annotated[int, Field(ge=1)]


class BaseSchema(BaseModel):
    """The base class of settings models: an immutable pydantic model that rejects unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, defer_build=True
    )
