"""The pydantic model for the settings of a report, which `report` and sweeps share."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from faceprobe.config.base_schema import BaseSchema, OneOrMany
from faceprobe.field_traits import UNHASHED_TEXT, OptionTraits, Trait
from faceprobe.reporting.comparison_config import ComparisonConfig
from faceprobe.reporting.labels import DisplayNames


def _join_nested_keys(names: Any) -> Any:
    """Turn `display_names.arcface.ab_relu=Ours` into the key `arcface, ab_relu`"""
    if not isinstance(names, dict):
        return names
    joined: dict[str, Any] = {}
    for key, name in names.items():
        if isinstance(name, dict):
            joined |= {f"{key}, {rest}": text for rest, text in _join_nested_keys(name).items()}
        else:
            joined[str(key)] = name
    return joined


class ComparisonSchema(BaseSchema):
    """The settings of a report that compares methods, such as its baseline and display names."""

    baseline: Annotated[str | None, UNHASHED_TEXT] = None
    metric: Annotated[OneOrMany[str] | None, Trait.UNHASHED] = None
    display_names: Annotated[
        dict[str, str], BeforeValidator(_join_nested_keys), Trait.UNHASHED, OptionTraits(Trait.TEXT)
    ] = Field(default={})
    columns: Annotated[OneOrMany[str] | None, UNHASHED_TEXT] = None
    rows: Annotated[OneOrMany[str] | None, UNHASHED_TEXT] = None

    @property
    def comparison(self) -> ComparisonConfig:
        """These settings as the object that `write_report` takes."""
        return ComparisonConfig(
            self.baseline,
            self.metric or (),
            DisplayNames(self.display_names),
            self.columns or (),
            self.rows or (),
        )
